"""Processes, pipes and the event loop, on which the rest of `host` is built."""
