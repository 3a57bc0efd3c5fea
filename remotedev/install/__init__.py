"""All that changes torch: registration, the table of patches and `torch.remote`."""
