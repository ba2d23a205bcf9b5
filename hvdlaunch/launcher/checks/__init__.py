"""Pure functions from a plan and its hosts' facts to findings, each with its fix."""
