"""Process groups, whose workers exchange tensors among themselves."""
