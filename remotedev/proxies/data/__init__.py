"""Data beside the GPU: mirrors folders on a worker, and moves loaders there."""
