"""`remotedev doctor`: connects as a program would, and prints what it finds."""

import contextlib
import platform
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .connecting import specs, workers
from .connecting.options import options_for, target_from_words
from .device import RemoteDevice
from .errors import RemoteError
from .links import ssh
from .native import build
from .native.choice import core
from .protocol import trials
from .protocol.tensors import from_bytes
from .protocol.toolchain import NotBuilt, is_turned_off
from .runtime.device_module import devices, memory
from .tensors import targets
from .wire.messages import BuildCore, RunTrial

_NAME = "doctor"
_say = partial(print, flush=True)


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _start(target: list[str], options: dict[str, Any]) -> workers.Worker:
    if target in ([], ["spawn"]):
        return workers.start(_NAME, options_for(specs.parse(_NAME), options))
    return workers.connect(_NAME, target_from_words(target), **options)


def examine(target: list[str], options: dict[str, Any], verify: bool) -> None:
    _say(f"client      Python {platform.python_version()}, torch {torch.__version__}")
    if not is_turned_off():
        with contextlib.suppress(NotBuilt):  # The next line says why.
            build.library(retry=True)
    _say(f"core        {core().description}")
    _say(f"connecting  {' '.join(target) or 'a spawned worker'}")
    with _start(target, options) as worker:
        where = target_from_words(target)
        url = where if isinstance(where, str) and target != ["spawn"] else None
        named = RemoteDevice(f"{_NAME}/{specs.parse(url).device if url else 'cpu'}")
        facts = targets.resolve(named).session.facts
        _say(f"worker      Python {facts.python}, torch {facts.torch}, on {facts.host}")
        _say(f"its core    {targets.resolve(named).session.ask(BuildCore())}")
        if facts.python.split(".")[:2] != list(platform.python_version_tuple()[:2]):
            _say("note        dev.run() sends your code as source, since the Pythons differ")
        for name in worker.devices:
            _say(f"device      {name}: {_describe(RemoteDevice(f'{_NAME}/{name}'))}")
        _measure(named)
        if verify:
            is_named = url and ssh.parse(url).device
            _verify(named if is_named else RemoteDevice(f"{_NAME}/{worker.devices[:2][-1]}"))


def _describe(dev: RemoteDevice) -> str:
    if (torch.arange(4, device=dev) * 2).tolist() != [0, 2, 4, 6]:
        raise RemoteError(f"{dev.device} computed a wrong result")
    try:
        free, total = (size / 2**30 for size in memory.mem_get_info(dev))
        return f"{devices.get_device_name(dev)}, {free:.1f} GiB of memory free, of {total:.1f}"
    except NotImplementedError:
        return "it works, and does not report its memory"


def _measure(dev: RemoteDevice) -> None:
    round_trip = statistics.median(_seconds(dev.synchronize) for _ in range(21))
    _say(f"round trip  {round_trip * 1000:.3f} ms")
    for megabytes in (1, 8, 64):  # A slow link stops early.
        data = torch.ones(megabytes * 10**6, dtype=torch.uint8)
        there = torch.empty_like(data, device=dev)
        up = _seconds(partial(there.copy_, data)) + _seconds(dev.synchronize)
        down = _seconds(there.cpu)
        if up + down > 0.5:
            break
    _say(f"bandwidth   {megabytes / up:.1f} MB/s up, {megabytes / down:.1f} MB/s down")


def _verify(dev: RemoteDevice) -> None:
    _say(f"verifying   on {dev.device}: through remotedev, and natively inside the worker")
    session, differing = targets.resolve(dev).session, []
    # Otherwise cuDNN may add up in another order each time.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for name, (_, _, is_mixed) in trials.TRIALS.items():
            ours, our_seconds = trials.run(name, dev, dev.device.type)
            data, native_seconds = session.ask(RunTrial(str(dev.device), name))
            native = from_bytes(data, torch.float32, ours.shape)
            tolerance = 5e-3 if is_mixed else 1e-4
            if torch.equal(ours, native):
                verdict = "agree exactly"
            else:
                agree = torch.allclose(ours, native, rtol=tolerance, atol=tolerance)
                verdict = (
                    f"{'agree, to' if agree else 'DIFFER, by'} {(ours - native).abs().max():.1e}"
                )
                differing += [] if agree else [name]
            _say(f"  {name:26}values {verdict:20}time {our_seconds / native_seconds:.2f} of native")
    if differing:
        raise RemoteError(
            f"values differ from native torch in: {'; '.join(differing)}. Do not train through "
            "this worker until it has the client's version of torch, and please report this output."
        )
