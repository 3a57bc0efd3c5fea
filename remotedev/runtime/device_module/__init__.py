"""`torch.remote`, after `torch.cuda`. A `device` of None means the current device."""

import inspect
from typing import Any

from ... import internals
from ..capture import *  # noqa: F403
from . import random
from .devices import *  # noqa: F403
from .memory import *  # noqa: F403
from .random import *  # noqa: F403
from .refused import reason_against as _reason_against
from .streams import *  # noqa: F403

# Without this, checkpointing would not save and restore the devices' random streams.
_initialized = True


def _hide_from_dynamo(namespace: Any) -> None:
    """After a graph break, it would compile each of these as if it were the user's code."""
    for value in namespace.values():
        if inspect.isfunction(value):
            internals.hide_from_dynamo(value)
        elif inspect.isclass(value) and value.__module__.startswith("remotedev."):
            _hide_from_dynamo(vars(value))


_hide_from_dynamo(globals())


def _is_in_bad_fork() -> bool:
    return False


def __getattr__(name: str) -> Any:
    if name == "default_generators":
        return random.default_generators()
    reason = _reason_against(name)
    raise AttributeError(f"torch.remote has no {name}{f': {reason}' if reason else '.'}")
