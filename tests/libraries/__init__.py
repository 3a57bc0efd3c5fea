"""Other libraries on a CPU worker, against the local CPU. `make test-cuda` runs these."""
