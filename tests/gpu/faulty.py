"""Checks that go wrong on purpose, for the tests of how that is reported."""

import os
import signal
import threading

import torch

from .registry import check


@check()
def wrong_value(side):
    x = torch.arange(100.0).to(side.device)
    if not side.is_native:
        x[3] += 1
    return {"x": x}


@check(seconds=5)
def crash_or_hang(side):
    if side.type == "remote":
        os.kill(os.getpid(), signal.SIGKILL)
    if side.type == "cuda":
        threading.Event().wait()
    return {"x": 1}


@check(needs=["no_such_package"])
def needy(side):
    return {"x": 1}


@check(seconds=1000)
def endless(side):
    threading.Event().wait()


@check()
def sound(side):
    return {"x": torch.arange(4, device=side.device) * 2}
