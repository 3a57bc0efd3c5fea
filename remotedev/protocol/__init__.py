"""What both ends agree on. It travels to the worker, so it imports only torch and itself."""
