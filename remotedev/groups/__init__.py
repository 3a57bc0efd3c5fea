"""Groups of workers that exchange tensors among themselves."""
