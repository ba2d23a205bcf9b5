"""A job is a series of attempts. Start reading in `train`."""
