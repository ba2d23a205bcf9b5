"""One start of the ranks: its events and output, hangs, and the diagnosis of a failure."""
