"""`torch.remote`, after `torch.cuda`. A `device` of None means the current device."""

from typing import Any

from ..capture import *  # noqa: F403
from . import random
from .devices import *  # noqa: F403
from .memory import *  # noqa: F403
from .random import *  # noqa: F403
from .refused import reason_against as _reason_against
from .streams import *  # noqa: F403

# Without this, checkpointing would not save and restore the devices' random streams.
_initialized = True


def _is_in_bad_fork() -> bool:
    return False


def __getattr__(name: str) -> Any:
    if name == "default_generators":
        return random.default_generators()
    reason = _reason_against(name)
    raise AttributeError(f"torch.remote has no {name}{f': {reason}' if reason else '.'}")
