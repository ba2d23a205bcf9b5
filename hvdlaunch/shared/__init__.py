"""Rules that the launcher and the hosts both need. They use only Python 3.6's standard library."""
