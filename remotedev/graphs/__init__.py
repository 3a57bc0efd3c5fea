"""Many ops as one command."""
