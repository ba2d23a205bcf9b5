"""What runs inside the training process, on Python 3.6 or later."""
