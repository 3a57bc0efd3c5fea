"""Bytes that reach a device: uploads, the cache of weights, and copies between workers."""
