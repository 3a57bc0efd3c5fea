"""Workers and their devices, by name."""
