"""Deal out the data that a script gives to `fit`."""
