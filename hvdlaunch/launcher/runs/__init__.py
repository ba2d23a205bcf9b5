"""The run directory: its paths, its writer, its readers, and `fetch`."""
