"""Ships compiled code to a worker."""
