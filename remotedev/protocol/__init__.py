"""What both ends agree on. It is sent to the worker, so it imports only torch and itself."""
