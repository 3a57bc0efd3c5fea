"""The dispatcher kernels of ops that cannot take the generic path."""
