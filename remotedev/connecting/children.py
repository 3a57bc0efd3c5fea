"""What a program that uses `multiprocessing` needs for its children."""

import multiprocessing
from typing import Any


def is_rerunning_script() -> bool:
    """Under `spawn` and `forkserver`, each child starts by running the top of the script again."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def fork_by_default() -> None:
    """Scripts for CUDA come from Linux, and count on it. `set_start_method` still works."""
    default: Any = multiprocessing.context._default_context
    default._default_context = multiprocessing.get_context("fork")
