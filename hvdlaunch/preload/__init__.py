"""The process that imports TensorFlow once, and forks a host's ranks. See `agent.preloader`."""
