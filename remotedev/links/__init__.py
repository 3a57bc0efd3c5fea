"""Links move bytes to and from a worker, and know nothing of tensors."""
