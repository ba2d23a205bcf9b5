"""Read what the user asked for into a frozen `JobSpec`."""
