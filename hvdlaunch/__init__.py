"""A launcher for distributed TensorFlow training on Horovod."""

__version__ = "0.1.0"
