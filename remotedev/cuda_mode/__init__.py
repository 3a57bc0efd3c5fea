"""CUDA mode, in which remote devices are called "cuda"."""
