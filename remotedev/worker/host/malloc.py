"""Tunes the C library's allocator. The benchmark gives its baselines the same settings."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Otherwise glibc hands back what a step frees, and the next step faults it all in again."""
    is_tuned = any(
        name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUN")) for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        # These are the ceilings that it would drift up to by itself.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
