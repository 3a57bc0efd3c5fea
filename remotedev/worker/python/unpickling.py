"""Loads the client's pickles."""

import importlib
import io
import pickle
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

from ..kernels import triton_sources


class Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, attachments: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._attachments = attachments

    def find_class(self, module: str, name: str) -> Any:
        if module == "remotedev.proxies.pickling":
            return {
                "attached": partial(_attached, self._attachments),
                "if_installed": _if_installed,
                "triton_function": triton_sources.load,
            }[name]
        try:
            return super().find_class(module, name)
        except ModuleNotFoundError as error:
            raise missing_package(error) from None


def _attached(attachments: list[Any], index: int, attributes: dict[str, Any] | None = None) -> Any:
    # Not a method: the unpickler would remember it, and the cycle would keep tensors alive.
    if attributes:
        vars(attachments[index]).update(attributes)
    return attachments[index]


def missing_package(error: ModuleNotFoundError) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"No module named {error.name!r} on the worker. Install its package for {sys.executable}.",
        name=error.name,
    )


def _if_installed(module: str, name: str | None) -> Any:
    try:
        found = importlib.import_module(module)
    except ImportError:
        return None
    return getattr(found, name) if name else found


def register_models(objects: Iterable[Any]) -> None:
    """Transformers records hidden states and router logits only for classes that it has built."""
    library = sys.modules.get("transformers.modeling_utils")
    if (registry := getattr(library, "_CAN_RECORD_REGISTRY", None)) is not None:
        for each in objects:
            if issubclass(type(each), library.PreTrainedModel):  # type: ignore[union-attr]
                key = str(type(each)) if type(registry) is dict else each
                registry[key] = getattr(each, "_can_record_outputs", None)
