"""Slurm: the allocation that the launcher runs in, job scripts, and requeueing."""
