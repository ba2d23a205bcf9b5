"""The commands that act on runs which exist already."""
