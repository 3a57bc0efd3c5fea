"""Children learn what "cuda" means, whatever environment they are given."""

import os
from typing import Any

from .. import launching
from ..patches.patch import Replace, around

_plan = ""  # A copy, since the program may clear its environment.


def keep_plan() -> None:
    global _plan
    _plan = os.environ[launching.CUDA_PLAN]
    os.putenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))


def adding_plan(position: int) -> Replace:
    """For a function that takes `env` at this position."""

    @around
    def start(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = list(args)
        if _plan and len(given) > position and given[position] is not None:
            given[position] = launching.with_plan(given[position], _plan)
        elif _plan and kwargs.get("env") is not None:
            kwargs["env"] = launching.with_plan(kwargs["env"], _plan)
        return original(*given, **kwargs)

    return start


@around
def putenv(original: Any, name: Any, value: Any, /) -> None:
    """`os.environ` shows what the program set. The real one, which children get, keeps ours too."""
    is_path = _plan and os.fsdecode(name) == "PYTHONPATH"
    original(name, launching.path_with_startup(os.fsdecode(value)) if is_path else value)


@around
def unsetenv(original: Any, name: Any, /) -> None:
    kept = _plan and launching.with_plan({}, _plan).get(os.fsdecode(name))
    os.putenv(name, kept) if kept else original(name)
