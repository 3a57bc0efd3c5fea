"""What `torch.cuda` has beyond `torch.remote`, or answers differently."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from .. import internals
from ..runtime.device_module import devices, random
from ..runtime.device_module.asking import query
from ..tensors import targets

# What a device that is not CUDA's claims to be: the oldest kind that has all the dtypes.
_STAND_IN = {"major": 8, "minor": 0, "gcnArchName": "none"}
# These compare the CUDA that they were built for with that of this machine's torch.
_ASKING_OF_THE_BUILD = "torchvision.", "torchaudio.", "torch.utils.cpp_extension"

version: str | None = None  # Of the workers' CUDA.


def get_device_properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(**_STAND_IN | query("get_device_properties", _plain(device)))


def get_device_capability(device: Any = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


def get_arch_list() -> list[str]:
    return list(devices.get_arch_list()) if targets.resolve().device.type == "cuda" else []


def _plain(device: Any) -> Any:
    return getattr(device, "idx", device)


def nothing(*_: Any, **__: Any) -> None:
    """For what only annotates or tunes the work of a local GPU."""


class DefaultGenerators:
    """How many there are is not settled until the first use."""

    def __len__(self) -> int:
        return targets.count()

    def __getitem__(self, index: Any) -> Any:
        return random.default_generators()[index]


@contextlib.contextmanager
def unmarked(*_: Any, **__: Any) -> Iterator[None]:
    yield


def _allow_legacy_types() -> None:
    """A CPU build has `torch.cuda.FloatTensor`, but refuses it for a flag ahead of its name."""
    for name, kind in vars(torch.cuda).items():
        if type(kind) is type(torch.FloatTensor) and not internals.has_cuda:
            fields = ctypes.string_at(id(kind) + type.__basicsize__ // 4, type.__basicsize__ // 2)
            place = type.__basicsize__ // 4 + fields.index(f"\1\0torch.cuda.{name}\0".encode())
            ctypes.c_bool.from_address(id(kind) + place).value = False


def version_attribute(_: Any) -> Any:
    """Takes the place of `torch.version.cuda`, since the answer depends on who asks."""
    ours = vars(torch.version).pop("cuda")

    def attribute(name: str) -> str | None:
        if name != "cuda":
            raise AttributeError(f"module 'torch.version' has no attribute {name!r}")
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return ours if asker.startswith(_ASKING_OF_THE_BUILD) else version

    return attribute


def prepare_torch() -> None:
    """What is not an attribute, and so is not in the table of patches."""
    internals.allow_jit_fusion_on_gpus(False)  # It would compile and launch kernels here.
    _allow_legacy_types()
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # Transformers would fetch compiled kernels.
