"""The ops that cannot take the generic path."""
