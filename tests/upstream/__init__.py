"""`make test-torch`: torch's own tests for CUDA, unchanged, under `remotedev run`."""
