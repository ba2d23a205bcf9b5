"""Runs on every host: gathers facts, writes shards, and starts, watches and kills ranks.

It uses the standard library only, and runs on Python 3.6.
"""
