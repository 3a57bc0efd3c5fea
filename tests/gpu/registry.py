"""What a check is, and the list of them in the order in which they run."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from .requirements import CannotRun

CHECKS = {}


@dataclass(frozen=True)
class Side:
    """One of the three ways to reach the device. Each check is called with it."""

    device: Any
    hardware: str  # What really computes: "cuda" or "cpu".
    is_native: bool
    is_null: bool

    @property
    def type(self):
        return torch.device(self.device).type

    @property
    def module(self):
        """`torch.cuda`, or what stands for it."""
        return torch.get_device_module(self.type)

    @property
    def half(self):
        """The dtype that autocast takes by default on this hardware."""
        return torch.float16 if self.hardware == "cuda" else torch.bfloat16


@dataclass(frozen=True)
class Check:
    function: Callable
    cases: Any = ("",)
    tolerance: float = 1e-4
    runs: int = 2
    seconds: float = 60
    needs: tuple = ()
    is_timing: bool = False
    wanted_cases: str = ""

    @property
    def name(self):
        return self.function.__name__


def check(**options):
    """Register `function(side, case)`, which returns a dict of results: tensors, lists and so on.

    cases: their names, or a function that gives them for the native side. With none, the function
        takes only `side`. A crash or a hang costs one case.
    tolerance: the largest distance from a native tensor, as a share of its norm. 0 is exact.
    runs: how often each side runs a case. Remotedev takes other paths for a call that it has seen,
        and a second native run shows which results the device itself does not repeat.
    seconds: after this long, a case has hung.
    needs: packages without which it is not run.
    is_timing: it returns seconds, and runs on one side at a time, after all others.
    """

    def register(function):
        CHECKS[function.__name__] = Check(function, **options)
        return function

    return register


def select(only):
    """The checks that the command line names, in their order here. By default, all of them."""
    patterns = {}
    for name, _, pattern in (word.partition(":") for word in only or CHECKS):
        if name not in CHECKS:
            raise CannotRun(f"no check is named {name!r}. Known: {', '.join(CHECKS)}.")
        try:
            re.compile(pattern)
        except re.error as error:
            raise CannotRun(f"{pattern!r} is not a regular expression: {error}.") from None
        patterns.setdefault(name, []).append(pattern)
    chosen = [
        replace(each, wanted_cases="|".join(patterns[name]))
        for name, each in CHECKS.items()
        if name in patterns
    ]
    return sorted(chosen, key=lambda each: each.is_timing)
