"""A CUDA build of torch, on GPUs that compute nothing. Run these with `make test-cuda`."""
