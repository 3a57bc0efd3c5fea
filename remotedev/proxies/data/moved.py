"""A batch's tensors under `--data`: on the device, in a script that takes them to be on the CPU."""

from typing import Any

import torch
from torch import Tensor

from ...internals import NoTorchFunction
from ...protocol.internals import tree_leaves, tree_map
from ...protocol.trees import tensors_among

_REMEDY = (
    "`remotedev run --data` put this batch on the device. Call .cpu() on it, or .to(device) on "
    "both tensors."
)
_COPYING = "__repr__", "__reduce_ex__", "__deepcopy__", "__format__"
_RANDOM = set(
    """rand_like randn_like randint_like bernoulli multinomial normal poisson dropout dropout1d
    dropout2d dropout3d bernoulli_ normal_ uniform_ random_ exponential_""".split()
)
_MISMATCHES = "same device", "CPU int64 tensor"


class Moved(Tensor):
    """Until the script puts it on a device, it also works where only a CPU tensor would."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if not all(kind is cls or kind is Tensor for kind in types):
            with NoTorchFunction():
                args, kwargs = tree_map(_plain, (args, kwargs))
            return function(*args, **kwargs)
        with NoTorchFunction():
            if name in _COPYING:
                return function(*map(_plain, args), **kwargs)
            if name == "cuda" or (name == "to" and _names_device(args, kwargs)):
                result = function(given := _plain(args[0]), *args[1:], **kwargs)
                return result.clone() if result is given else result  # An upload makes a copy.
            if name in ("numpy", "__array__"):
                array = function(_on_cpu(args[0]), *args[1:], **kwargs)
                array.flags.writeable = False  # A write would not reach the tensor.
                return array
            if name == "pin_memory":
                return args[0]
            if name == "_pack_padded_sequence":
                args = args[0], _on_cpu(args[1]), *args[2:]
            tensors = tensors_among(args, kwargs)
            is_local = all(type(x) is Moved or x.is_cpu for x in tensors)
            if is_local and name in _RANDOM and "device" not in kwargs:  # From the CPU's stream.
                result = function(*map(_on_cpu, args), **tree_map(_on_cpu, kwargs))
                writes = name.endswith("_") or kwargs.get("inplace")
                return args[0].copy_(result) if writes else result
            try:
                result = function(*args, **kwargs)
            except RuntimeError as error:
                if not any(words in str(error) for words in _MISMATCHES):
                    raise
                if not is_local or "out" in kwargs:
                    raise RuntimeError(f"{error} {_REMEDY}") from None
                return _mixed(function, name, args, kwargs)
            if is_local and name != "__get__":
                for each in tree_leaves(result):
                    marked(each)
            return result


def _mixed(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Without `--data`, all its tensors would be on the CPU."""
    writes = name == "__setitem__" or name.startswith("__i") or (name[-1:] == "_" != name[-2:-1])
    if writes and type(args[0]) is Moved:
        device = args[0].device
        args, kwargs = tree_map(
            lambda x: x.to(device) if isinstance(x, Tensor) else x, (args, kwargs)
        )
    else:
        args, kwargs = tree_map(_on_cpu, (args, kwargs))
    return function(*args, **kwargs)


def _names_device(args: Any, kwargs: Any) -> bool:
    given = *args[1:2], kwargs.get("device")
    return any(isinstance(x, (str, int, torch.device)) or type(x) is Tensor for x in given)


def _plain(value: Any) -> Any:
    return value.as_subclass(Tensor) if type(value) is Moved else value


def _on_cpu(value: Any) -> Any:
    return _plain(value).cpu() if type(value) is Moved else value


def marked(value: Any) -> Any:
    if type(value) is Tensor and not value.is_cpu:
        value.__class__ = Moved
    return value
