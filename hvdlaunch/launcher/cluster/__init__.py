"""The connections to all agents, as one group."""
