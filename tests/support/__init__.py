"""What the tests share: the test cluster, ways to launch, and the fake nvidia-smi."""
