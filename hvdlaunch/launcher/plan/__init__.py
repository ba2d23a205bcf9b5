"""Pure functions from a `JobSpec` and `HostFacts` to ranks, devices and environments."""
