"""`fetch`: values on their way to the CPU, while the program goes on."""

import copy
import gc
import os
import types
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..protocol.tensors import assemble, disassemble, has_parts, meta_of, packed
from ..tensors.storage import session_of
from . import downloads

_CODE = type, types.ModuleType, types.FunctionType, types.MethodType, types.GeneratorType
_CONTAINERS = list, dict, set


class _Collector:
    """One thread, so that callbacks run in the order of the calls."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(1, "remotedev-fetch")


_collector = _Collector()
os.register_at_fork(after_in_child=_collector.__init__)  # type: ignore[misc]


def _start(tensor: Tensor, due: list[Callable[[], object]]) -> Tensor:
    """A CPU tensor, which has its values once the functions in `due` have been called."""
    if session_of(tensor) is None:
        return tensor.detach().to("cpu", copy=True)
    if has_parts(tensor):
        form, parts = disassemble(tensor)
        return assemble(form, [_start(part, due) for part in parts])
    dtype, shape, strides = packed(meta_of(tensor))[:3]
    with torch.inference_mode(False):  # The collecting thread could not write to such a tensor.
        local = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    due.append(downloads.start_download(local, tensor))
    return local


def _search(value: Any) -> tuple[list[Tensor], dict[int, Any]]:
    """The tensors in `value`, and by id the objects in it that need no copy."""
    found, holders, unvisited = {id(value): value}, defaultdict(list), [value]
    while unvisited:
        item = unvisited.pop()
        is_proxy = str(type(item).__module__).startswith("remotedev.")
        if not (is_proxy or isinstance(item, (Tensor, *_CODE))):
            for inner in gc.get_referents(item):
                holders[id(inner)].append(id(item))
                if id(inner) not in found:
                    found[id(inner)] = inner
                    unvisited.append(inner)
    tensors = [item for item in found.values() if issubclass(type(item), Tensor)]
    leading = list(map(id, tensors))
    while leading:
        found.pop(key := leading.pop(), None)
        leading += holders.pop(key, ())
    return tensors, {key: item for key, item in found.items() if type(item) not in _CONTAINERS}


def fetch(value: Any) -> "Future[Any]":
    """A future of `value` with CPU copies of its tensors, as they are now. It does not wait."""
    due: list[Callable[[], object]] = []
    tensors, memo = _search(value)
    result = copy.deepcopy(value, memo | {id(x): _start(x, due) for x in tensors})

    def finish() -> Any:
        for download in due:
            download()
        return result

    return _collector.pool.submit(finish)
