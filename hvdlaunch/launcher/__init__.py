"""What runs on the user's machine. It needs Python 3.10, and may use libraries."""
