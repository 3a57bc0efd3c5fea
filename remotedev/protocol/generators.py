"""The state of Python's, NumPy's and torch's random generators, as plain data."""

import importlib
import random
import sys
from typing import Any

import torch

# The modules whose functions draw from one hidden generator.
GLOBAL_STREAMS = ("random", "numpy.random")


def global_generator(module: str) -> Any:
    return importlib.import_module(module).shuffle.__self__


def stream_of(value: Any) -> str | None:
    """The module whose hidden generator `value` is, if any."""
    if not str(type(value).__module__).startswith(GLOBAL_STREAMS):
        return None
    loaded = (name for name in GLOBAL_STREAMS if name in sys.modules)
    return next((name for name in loaded if value is global_generator(name)), None)


def state_of(value: Any) -> Any:
    """None if `value` is not a generator."""
    if isinstance(value, random.Random):
        return random.Random.getstate(value)
    if isinstance(value, torch.Generator):
        return bytes(value.get_state().tolist())
    if numpy_random := sys.modules.get("numpy.random"):
        if isinstance(value, numpy_random.RandomState):
            return value.get_state(legacy=False)
        if isinstance(value, numpy_random.BitGenerator):
            return value.state
    return None


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.state = state
