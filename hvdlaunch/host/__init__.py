"""What runs on every host: it gathers facts, writes shards, and starts, watches and kills ranks.

It uses the standard library only, and runs on Python 3.6. Modules that are slow to import, and
that a job may not need, are imported where they are used.
"""
