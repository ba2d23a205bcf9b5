"""What runs inside a rank: the hook, and the library behind `hvdlaunch.keras`."""
