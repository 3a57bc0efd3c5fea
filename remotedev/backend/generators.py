"""Saved generators name this module."""

from ..runtime.generators import RemoteGenerator

__all__ = ["RemoteGenerator"]
