"""Compiled extensions in CUDA mode. Their Python runs here, and their functions on the worker."""
