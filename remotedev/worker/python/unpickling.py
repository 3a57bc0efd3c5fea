"""Loads the client's pickles."""

import importlib
import io
import marshal
import pickle
import sys
import zlib
from collections.abc import Iterable
from functools import partial
from types import CodeType
from typing import Any

from ...wire import source_code
from ..kernels import triton_sources
from .classes import Classes


class Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, attachments: list[Any], classes: Classes | None = None) -> None:
        super().__init__(io.BytesIO(data))
        self._attachments, self._classes = attachments, classes or Classes()

    def find_class(self, module: str, name: str) -> Any:
        if module == "remotedev.proxies.pickling":
            return {
                "attached": partial(_attached, self._attachments),
                "if_installed": _if_installed,
                "triton_function": triton_sources.load,
            }[name]
        if module == "remotedev.proxies.as_source":
            return source_code.twin
        if name in ("_make_skeleton_class", "_make_skeleton_enum") and "cloudpickle" in module:
            return partial(self._classes.make, super().find_class(module, name))
        try:
            return super().find_class(module, name)
        except ModuleNotFoundError as error:
            raise missing_package(error) from None


def _attached(attachments: list[Any], index: int, attributes: dict[str, Any] | None = None) -> Any:
    # Not a method: the unpickler would remember it, and the cycle would keep tensors alive.
    if attributes:
        vars(attachments[index]).update(attributes)
    return attachments[index]


def load_code(data: bytes) -> CodeType:
    """From bytecode, or from source if the client has another Python."""
    if isinstance(loaded := marshal.loads(data), CodeType):
        return loaded
    text, closure, place = zlib.decompress(loaded[0]), loaded[1], source_code.Place(*loaded[2])
    remedy = "Use `remotedev setup` to get the client's version of Python there."
    try:
        code = source_code.code_at(text.decode(), place)
    except SyntaxError as error:
        raise SyntaxError(f"the worker's Python cannot read this: {error}. {remedy}") from None
    if code is None or code.co_freevars != closure:
        raise RuntimeError(f"{place.name!r} has other variables in the worker's Python. {remedy}")
    return code


def missing_package(error: ModuleNotFoundError) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"No module named {error.name!r} on the worker. Install its package for {sys.executable}, "
        "or run `remotedev setup ssh://host PACKAGE`.",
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
