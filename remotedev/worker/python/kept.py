"""The values of `dev.kept`, which outlive a client."""

import gc
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import jobs
from ..store import Store
from .inputs import Location, parameter_at
from .snapshots import ATOMS, DEFINITIONS

values: dict[str, Any] = {}
observers: list[Callable[[dict[str, Any]], None]] = []
_reporting = threading.Lock()


def report() -> None:
    with _reporting:
        for observer in observers:
            observer({"pid": os.getpid(), "jobs": len(jobs.unfinished), "kept": list(values)})


jobs.observers.append(report)


def keep(name: str, value: Any) -> None:
    values[name] = value
    report()


def keep_again(name: str, value: Any) -> None:
    """In place, since another kept value may hold it, as a scheduler does its optimizer."""
    old = values[name]
    if jobs.is_in_job(old):
        raise RuntimeError("a job is using it. Wait for the job, and store it again")
    if hasattr(old, "__dict__") and not isinstance(old, (torch.Tensor, dict, list, tuple, set)):
        old.__dict__ = vars(value)
    else:
        values[name] = value


def forget(name: str) -> None:
    del values[name]
    report()


def parameters_of(name: str) -> list[nn.Parameter]:
    """Those that an object holds, such as an optimizer. A module's come with its proxy."""
    found, queue, seen = [], [values[name]], set[int]()
    if isinstance(queue[0], (nn.Module, torch.Tensor)):
        return []
    while queue:
        value = queue.pop()
        if isinstance(value, nn.Parameter):
            found.append(value)
        elif isinstance(value, jobs.Job):
            continue
        elif not isinstance(value, (torch.Tensor, *DEFINITIONS)):
            held = {id(x): x for x in gc.get_referents(value) if type(x) not in ATOMS}
            queue += [each for key, each in held.items() if key not in seen]
            seen.update(held)
    return found


def move_parameters(store: Store, moves: list[tuple[Location, Location, bool]]) -> None:
    """Each stays the same object, for every module and optimizer that holds it."""
    found = [store.parameters.get(old[1][-1]) for old, _, _ in moves]
    if jobs.is_in_job(*found):
        raise RuntimeError("a job is using a kept parameter that you changed. Wait for the job")
    for parameter, (_, new, requires_grad) in zip(found, moves, strict=True):
        if parameter is not None:
            parameter_at(store, new, parameter).requires_grad_(requires_grad)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "keep": keep,
    "keep_again": keep_again,
    "forget": forget,
    "kept_value": values.__getitem__,
    "kept_parameters": parameters_of,
    "kept_names": lambda: list(values),
}
