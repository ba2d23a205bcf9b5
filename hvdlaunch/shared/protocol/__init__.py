"""The messages between the launcher, the agents and the ranks."""
