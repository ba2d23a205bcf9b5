"""Open a byte pipe to an agent: on this machine, over SSH, or through srun."""
