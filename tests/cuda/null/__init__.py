"""GPUs that compute nothing. A CUDA build of torch runs all of its real host code on them.

Start a process with `python -m tests.cuda.null COMMAND...`. Inside it, these are the controls.
"""

import ctypes

_DEVICE_SIDE_ASSERT = 710


def is_loaded():
    """Whether this process's GPUs are null ones."""
    return hasattr(ctypes.CDLL(None), "nullcuda_start_recording")


def start_recording():
    ctypes.CDLL(None).nullcuda_start_recording()


def stop_recording():
    """A line for each thing asked of a GPU: kernel, library, collective, copy, sync and so on."""
    stop = ctypes.CDLL(None).nullcuda_stop_recording
    stop.restype = ctypes.c_char_p
    return stop().decode().splitlines()


def set_kernel_seconds(seconds):
    """Make every kernel keep its stream busy for this long. The default is no time at all."""
    ctypes.CDLL(None).nullcuda_set_kernel_seconds(ctypes.c_double(seconds))


def trigger_device_side_assert():
    """From now on every launch and wait in this process fails, as after a real assert."""
    ctypes.CDLL(None).nullcuda_set_fault(_DEVICE_SIDE_ASSERT)
