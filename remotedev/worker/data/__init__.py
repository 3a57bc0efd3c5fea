"""Data beside the GPU: mirrored folders, and the loaders that read them."""
