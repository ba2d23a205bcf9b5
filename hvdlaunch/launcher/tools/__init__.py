"""Commands that run jobs of their own: `doctor`, `bench` and `setup`."""
