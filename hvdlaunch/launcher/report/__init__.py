"""`hvdlaunch report`: runs side by side, in one HTML file."""
