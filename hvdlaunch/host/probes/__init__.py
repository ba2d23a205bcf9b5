"""Find out what a host has, and what a script needs."""
