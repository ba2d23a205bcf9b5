"""Collectives and sharded data, on TensorFlow and Horovod."""
