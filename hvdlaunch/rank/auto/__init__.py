"""`--auto` distributes a script that was written for one GPU."""
