"""What `torch.cuda` has beyond `torch.remote`, or answers differently."""

import ctypes
import os
import sys
import uuid
from types import SimpleNamespace
from typing import Any

import torch

from .. import internals
from ..runtime.asking import query
from ..runtime.device_module import devices, random
from ..tensors import targets

# What a device that is not CUDA's claims to be: the oldest kind that has all the dtypes.
_STAND_IN = {
    "major": 8,
    "minor": 0,
    "gcnArchName": "none",
    "uuid": "00000000-0000-0000-0000-000000000000",
    "warp_size": 32,
    "max_threads_per_block": 1024,
    "max_threads_per_multi_processor": 2048,
    "regs_per_multiprocessor": 65536,
    **dict.fromkeys(
        "shared_memory_per_block shared_memory_per_block_optin "
        "shared_memory_per_multiprocessor".split(),
        48 * 1024,
    ),
    **dict.fromkeys(
        "L2_cache_size clock_rate is_integrated is_multi_gpu_board memory_bus_width "
        "memory_clock_rate pci_bus_id pci_device_id pci_domain_id".split(),
        0,
    ),
}
# These compare the CUDA that they were built for with that of this machine's torch.
_ASKING_OF_THE_BUILD = "torchvision.", "torchaudio.", "torch.utils.cpp_extension"

version: str | None = None  # Of the workers' CUDA.


class DeviceProperties(SimpleNamespace):
    pass


class Uuid(str):
    @property
    def bytes(self) -> list[int]:
        return list(uuid.UUID(self).bytes)


def has_context(index: int) -> bool:
    return index in targets.table


def get_device_properties(device: Any = None) -> DeviceProperties:
    fields = _STAND_IN | query("get_device_properties", device)
    return DeviceProperties(**fields | {"uuid": Uuid(fields["uuid"])})


def get_device_capability(device: Any = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


def get_arch_list() -> list[str]:
    return list(devices.get_arch_list()) if targets.resolve().device.type == "cuda" else []


def nothing(*_: Any, **__: Any) -> None:
    """For what only annotates or tunes the work of a local GPU."""


class DefaultGenerators:
    """How many there are is not settled until the first use."""

    def __len__(self) -> int:
        return targets.count()

    def __getitem__(self, index: Any) -> Any:
        return random.default_generators()[index]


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
