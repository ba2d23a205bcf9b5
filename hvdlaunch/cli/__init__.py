"""Console scripts that were installed with version 0.1.0 import `hvdlaunch.cli.main`."""
