"""What a checkpoint holds of a model and of its callbacks."""
