"""`fetch`: values on their way to the CPU, while the program goes on."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..protocol.internals import tree_map
from ..protocol.tensors import assemble, disassemble, has_parts, layout_of, packed
from ..tensors.storage import session_of
from . import transfers


class _Collector:
    """One thread, so that callbacks run in the order of the calls."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(1, "remotedev-fetch")


_collector = _Collector()
os.register_at_fork(after_in_child=_collector.__init__)  # type: ignore[misc]


def _start(value: Any) -> Callable[[], Any]:
    if not isinstance(value, Tensor):
        return lambda: value
    if session_of(value) is None:
        copy = value.detach().to("cpu", copy=True)
        return lambda: copy
    if has_parts(value):
        form, parts = disassemble(value)
        started = list(map(_start, parts))
        return lambda: assemble(form, [finish() for finish in started])
    dtype, shape, strides = packed(layout_of(value))[:3]
    with torch.inference_mode(False):  # The collecting thread could not write to such a tensor.
        local = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    return transfers.start_download(local, value)


def fetch(value: Any) -> "Future[Any]":
    """A future of `value` with CPU copies of its tensors, as they are now. It does not wait."""
    started = tree_map(_start, value)
    return _collector.pool.submit(tree_map, lambda finish: finish(), started)
