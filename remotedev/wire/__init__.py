"""Frames and messages. Both ends run it. It uses only the standard library, and does no I/O."""
