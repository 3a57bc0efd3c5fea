"""What a program in CUDA mode, or one that uses `multiprocessing`, needs for its children."""

import functools
import multiprocessing
import os
import subprocess
from collections.abc import Callable
from typing import Any

from .. import launching

# Each function that can give a child another environment, and the position of its `env`.
_TAKING_ENV = [
    (subprocess.Popen, "__init__", 11),
    (os, "execve", 2),
    (os, "posix_spawn", 2),
    (os, "posix_spawnp", 2),
]


def is_rerunning_script() -> bool:
    """Under `spawn` and `forkserver`, each child starts by running the top of the script again."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def fork_by_default() -> None:
    """Scripts for CUDA come from Linux, and count on it. `set_start_method` still works."""
    default: Any = multiprocessing.context._default_context
    default._default_context = multiprocessing.get_context("fork")


def keep_plan() -> None:
    """From now on, children learn what "cuda" means whatever environment they are given."""
    plan = os.environ[launching.CUDA_PLAN]
    for owner, name, position in _TAKING_ENV:
        if original := getattr(owner, name, None):
            setattr(owner, name, _adding_plan(original, position, plan))
    _guard_own_environment(plan)


def _adding_plan(original: Callable[..., Any], position: int, plan: str) -> Callable[..., Any]:
    @functools.wraps(original)
    def start(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position and args[position] is not None:
            args = (
                *args[:position],
                launching.with_plan(args[position], plan),
                *args[position + 1 :],
            )
        elif kwargs.get("env") is not None:
            kwargs["env"] = launching.with_plan(kwargs["env"], plan)
        return original(*args, **kwargs)

    return start


def _guard_own_environment(plan: str) -> None:
    """`os.environ` shows what the program set. The real one, which children get, keeps ours too."""
    put, unset = os.putenv, os.unsetenv

    @functools.wraps(put)
    def putenv(name: Any, value: Any, /) -> None:
        is_path = os.fsdecode(name) == "PYTHONPATH"
        put(name, launching.path_with_startup(os.fsdecode(value)) if is_path else value)

    @functools.wraps(unset)
    def unsetenv(name: Any, /) -> None:
        kept = launching.with_plan({}, plan).get(os.fsdecode(name))
        put(name, kept) if kept else unset(name)

    os.putenv, os.unsetenv = putenv, unsetenv
    putenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
