"""Makes `torch.cuda` answer for the workers. What it cannot answer raises."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from .. import internals
from ..errors import RemoteError
from ..kernels import attention
from ..patches import rebinding
from ..runtime import capture, device_module
from ..runtime.device_module import devices, memory, random, refused, streams
from ..runtime.device_module.asking import query
from ..tensors import targets
from . import comm, tracebacks

# What a device that is not CUDA's claims to be: the oldest kind that has all the dtypes.
_STAND_IN = {"major": 8, "minor": 0, "gcnArchName": "none"}
# These compare the CUDA that they were built for with that of this machine's torch.
_ASKING_OF_THE_BUILD = "torchvision.", "torchaudio.", "torch.utils.cpp_extension"
_REFUSED_MODULES = "gds", "green_contexts", "jiterator", "nccl", "tunable"


def get_device_properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(**_STAND_IN | query("get_device_properties", _plain(device)))


def get_device_capability(device: Any = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


def get_arch_list() -> list[str]:
    return list(devices.get_arch_list()) if targets.resolve().device.type == "cuda" else []


def _plain(device: Any) -> Any:
    return getattr(device, "idx", device)


def _nothing(*_: Any, **__: Any) -> None:
    """For what only annotates or tunes the work of a local GPU."""


class _DefaultGenerators:
    """How many there are is not settled until the first use."""

    def __len__(self) -> int:
        return targets.count()

    def __getitem__(self, index: Any) -> Any:
        return random.default_generators()[index]


@contextlib.contextmanager
def _unmarked(*_: Any, **__: Any) -> Iterator[None]:
    yield


def _refusing(name: str, reason: str, original: Any) -> Any:
    def refuse(*_: Any, **__: Any) -> None:
        raise RemoteError(f"torch.cuda.{name} does not work on a remote GPU: {reason}")

    if isinstance(original, type):
        return type(name, (), {"__init__": refuse})
    return functools.wraps(original)(refuse)


def _replacements() -> dict[str, Any]:
    ours = {
        name: getattr(device_module, name)
        for part in (capture, devices, memory, random, streams)
        for name in part.__all__
    }
    for name, original in vars(torch.cuda).items():
        is_kept = name.endswith(("Tensor", "Storage", "Error")) or not callable(original)
        if (reason := refused.reason_against(name)) and not is_kept and name not in ours:
            ours[name] = _refusing(name, reason, original)
    return ours | {
        "get_device_properties": get_device_properties,
        "get_device_capability": get_device_capability,
        "get_arch_list": get_arch_list,
        "CUDAGraph": ours.pop("Graph"),
        "make_graphed_callables": torch.cuda.make_graphed_callables,
        "default_generators": _DefaultGenerators(),
        "ipc_collect": _nothing,
        "_lazy_init": lambda: None,
        "_lazy_call": lambda action, **_: action(),
        "_is_in_bad_fork": lambda: False,
        "_initialized": True,  # Without this, checkpointing would not restore random streams.
        "_exchange_device": devices.exchange_device,
        "_maybe_exchange_device": lambda index: devices.exchange_device(index),
        "_sleep": _nothing,
    }


def _of_submodules() -> dict[str, dict[str, Callable[..., Any]]]:
    there = "it belongs to CUDA's own tools. Use torch.cuda inside dev.run()."
    found = {
        f"torch.cuda.{module}": {
            name: _refusing(f"{module}.{name}", there, value)
            for name, value in vars(sys.modules[f"torch.cuda.{module}"]).items()
            if getattr(value, "__module__", "") == f"torch.cuda.{module}" and name[0] != "_"
        }
        for module in _REFUSED_MODULES
        if f"torch.cuda.{module}" in sys.modules
    }
    found["torch.cuda.nccl"]["is_available"] = lambda _: False
    found["torch.cuda.memory"] = {
        name: _refusing(f"memory.{name}", there, _nothing)
        for name in ("_record_memory_history", "_snapshot", "_dump_snapshot")
    }
    marks = "range_push", "range_pop", "range_start", "range_end", "mark"
    return found | {
        "torch.cuda.nvtx": dict.fromkeys(marks, _nothing) | {"range": _unmarked},
        "torch.cuda.profiler": {"start": _nothing, "stop": _nothing},
        "torch.backends.cuda": {
            "is_built": lambda: True,
            "is_flash_attention_available": lambda: True,
            **{
                f"can_use_{kind}_attention": functools.partial(
                    attention.can_use, getattr(SDPBackend, f"{kind.upper()}_ATTENTION")
                )
                for kind in ("flash", "efficient", "cudnn")
            },
        },
        "torch.backends.cudnn": {
            "version": lambda: query("cudnn_version", None),
            "is_available": lambda: query("cudnn_version", None) is not None,
        },
    }


def take_over() -> None:
    changes = [(torch.cuda, name, value) for name, value in _replacements().items()]
    for module, names in _of_submodules().items():
        owner = getattr(sys.modules[module], "m", sys.modules[module])  # Past a PropModule.
        changes += [(owner, name, value) for name, value in names.items()]
    rebinding.rebind(changes)
    internals.add_native_functions(comm.FUNCTIONS)
    internals.allow_jit_fusion_on_gpus(False)  # It would compile and launch kernels here.
    _allow_legacy_types()
    tracebacks.hide_our_frames()
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # Transformers would fetch compiled kernels.


def _allow_legacy_types() -> None:
    """A CPU build has `torch.cuda.FloatTensor`, but refuses it for a flag ahead of its name."""
    for name, kind in vars(torch.cuda).items():
        if type(kind) is type(torch.FloatTensor) and not internals.has_cuda:
            fields = ctypes.string_at(id(kind) + type.__basicsize__ // 4, type.__basicsize__ // 2)
            place = type.__basicsize__ // 4 + fields.index(f"\1\0torch.cuda.{name}\0".encode())
            ctypes.c_bool.from_address(id(kind) + place).value = False


def report_version(theirs: str | None) -> None:
    ours = vars(torch.version).pop("cuda")

    def attribute(name: str) -> str | None:
        if name != "cuda":
            raise AttributeError(f"module 'torch.version' has no attribute {name!r}")
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return ours if asker.startswith(_ASKING_OF_THE_BUILD) else theirs

    vars(torch.version)["__getattr__"] = attribute
