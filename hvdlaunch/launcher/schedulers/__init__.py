"""Batch systems that choose the hosts."""
