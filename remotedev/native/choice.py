"""The one place that chooses a core."""

import functools

from ..errors import RemoteError
from ..protocol.toolchain import NotBuilt, is_turned_off
from . import build, gil
from .base import Core
from .compiled import CompiledCore
from .fallback import FallbackCore


@functools.cache
def core() -> Core:
    gil.keep_on()
    if is_turned_off():
        return FallbackCore("REMOTEDEV_NATIVE turns the compiled one off")
    try:
        path = build.library()
    except NotBuilt as reason:
        return FallbackCore(str(reason))
    try:
        return CompiledCore(path)
    except OSError as error:
        return FallbackCore(f"the compiled one does not load ({error}). Delete {path}")


@functools.cache
def compiled() -> CompiledCore | None:
    return found if isinstance(found := core(), CompiledCore) else None


def is_compiled() -> bool:
    return compiled() is not None


def require_compiled_core(feature: str) -> CompiledCore:
    if not isinstance(found := core(), CompiledCore):
        raise RemoteError(f"{feature} needs the compiled core, but this is {found.description}.")
    return found
