"""The process that imports TensorFlow once, and forks the ranks. See `host.ranks.preloader`."""
