"""Triton's kernels on remote tensors. Only the launch goes to the worker.

Grids, heuristics, hooks and the autotuner's choices are Python, so they run here, unchanged.
"""
