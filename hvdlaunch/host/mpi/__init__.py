"""Make the ranks part of an Open MPI world."""
