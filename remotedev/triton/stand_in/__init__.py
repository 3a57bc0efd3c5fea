"""A `triton` package for a client that has none, such as a Mac.

A kernel's body never runs here, so most of Triton's names need only exist. The worker lists them.
"""
