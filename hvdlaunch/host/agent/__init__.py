"""The agent's entry point, and its answers to questions about files."""
