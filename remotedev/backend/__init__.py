"""Only what saved files name."""
