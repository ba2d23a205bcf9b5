"""Watches any script and reports to the agent. It uses the standard library only."""
