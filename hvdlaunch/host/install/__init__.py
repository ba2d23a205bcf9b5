"""Install TensorFlow and build Horovod for one interpreter."""
