"""The library behind `hvdlaunch.keras`."""
