"""A queued Slurm job may start such a script after its editable install has been updated."""

from hvdlaunch.launcher.cli.main import main

__all__ = ["main"]
