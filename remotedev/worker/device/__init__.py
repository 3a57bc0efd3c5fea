"""The state of the worker's devices: memory, random streams and events."""
