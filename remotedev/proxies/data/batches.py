"""Rebuilds a batch that `worker/data/batches.py` described. No constructor of a class runs."""

import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from ...internals import NoTorchFunction
from ...session import reports

_CONTAINERS = torch.Tensor, tuple, list, Mapping, SimpleNamespace


def rebuild(node: list[Any], mark: Callable[[Any], Any]) -> Any:
    """`mark` gets each tensor."""
    inner = partial(rebuild, mark=mark)
    match node:
        case "plain", value:
            return mark(value)
        case "list", *items:
            return list(map(inner, items))
        case "tuple", *items:
            return tuple(map(inner, items))
        case "dict", *items:
            return dict(map(inner, items))
        case "path", text:
            return Path(inner(text))
        case "member", kind, name if isinstance(known := reports.known_class(*kind), enum.EnumMeta):
            return known[name]
        case "member", kind, _:
            raise TypeError(f"a batch holds a {'.'.join(kind)}. Import that class here too.")
        case "strings", strings:
            import numpy

            return numpy.array(inner(strings), dtype=str)[()]
    _, (module, name), content, state = node
    kind = reports.known_class(module, name)
    try:
        if not (kind and _holds_only_data(kind, module, name)):
            raise TypeError
        made = _empty(kind, inner(content))
    except TypeError:
        raise TypeError(
            f"a batch holds a {module}.{name}, which cannot come back from a worker. Have the "
            "collate function turn it into tensors or plain data."
        ) from None
    for attribute, value in inner(state).items():
        object.__setattr__(made, attribute, value)
    return made


def _holds_only_data(kind: type, module: str, name: str) -> bool:
    """Otherwise a worker could have the client act, by choosing an object's class and state."""
    is_own = (module, name) in reports.classes_sent
    is_container = issubclass(kind, _CONTAINERS) or dataclasses.is_dataclass(kind)
    return (is_own or is_container) and not hasattr(kind, "__del__")


def _empty(kind: Any, content: Any) -> Any:
    """It has no attributes yet. Raises TypeError if compiled code holds a part of its state."""
    if issubclass(kind, torch.Tensor):
        with NoTorchFunction():
            return content.as_subclass(kind)
    if kind is PackedSequence:  # Torch keeps its batch sizes on the CPU.
        content[1] = content[1].cpu()
    if issubclass(kind, tuple):
        return tuple.__new__(kind, content)
    base: Any = next(
        b for b in (OrderedDict, dict, list, SimpleNamespace, object) if issubclass(kind, b)
    )
    made = base.__new__(kind)
    if base is list:
        list.extend(made, content)
    elif content:
        for key, value in content.items():
            base.__setitem__(made, key, value)
    return made
