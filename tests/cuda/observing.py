"""Sees what a GPU is asked, by a program that runs through remotedev or inside the worker."""

import importlib
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

WORK = "kernel", "library", "memset", "copy device", "graph"


def there(device, name, *args):
    """Call "module:function" of this package in the process that has the GPU."""

    def call(name, *args):
        module, function = name.split(":")
        return getattr(importlib.import_module(f"tests.cuda.{module}"), function)(*args)

    return device.run(call, name, *args) if hasattr(device, "run") else call(name, *args)


@contextmanager
def recording(device):
    lines = []
    there(device, "null:start_recording")
    try:
        yield lines
    finally:
        lines += there(device, "null:stop_recording")


def count(lines, start):
    return sum(line.startswith(start) for line in lines)


def work(lines, kinds=WORK):
    return dict(Counter(line for line in lines if line.startswith(kinds)))


def metadata(results):
    """The stride of a dimension of one element means nothing."""
    return [
        (
            x.dtype,
            tuple(x.shape),
            [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1 and x.numel()],
        )
        if isinstance(x, torch.Tensor) and x.layout is torch.strided
        else x is None
        for x in tree_leaves(results)
    ]


def difference(native, ours):
    extra = {line: ours.get(line, 0) - native.get(line, 0) for line in native.keys() | ours.keys()}
    return "\n".join(f"{number:+} {line[:200]}" for line, number in extra.items() if number)
