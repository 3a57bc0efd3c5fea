"""What changes in a process whose remote devices are called "cuda"."""
