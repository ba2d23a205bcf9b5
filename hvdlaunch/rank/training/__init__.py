"""The training loop, checkpoint files and progress. Nothing here imports TensorFlow."""
