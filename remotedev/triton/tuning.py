"""The autotuner stays here. The worker times each launch, so the link's delay does not count."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..tensors.targets import Target
from .launching import sent_to, split, target_of, timing
from .sources import is_jit

_TIMED_LAUNCHES = 10


def _measure(kernel: Any, target: Target, launch: Callable[[], None], quantiles: Any) -> Any:
    timing.kernel = kernel
    try:
        for _ in range(1 if target.device.type == "cpu" else _TIMED_LAUNCHES):
            launch()
    finally:
        timing.kernel = None
    times = sorted(sent_to(target, kernel).times())
    return [times[int(quantile * len(times))] for quantile in quantiles]


def _target_for(given: Sequence[Any]) -> Target | None:
    return target_of(split([value for value in given if not inspect.isfunction(value)], {})[1])


def bench(original: Any, tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
    """Triton's own method still runs the hooks, and a `do_bench` that the user gave."""
    is_users = tuner._do_bench and not tuner._do_bench.__module__.startswith("triton.")
    if is_users or not (target := _target_for([*args, *kwargs.values()])):
        return original(tuner, *args, config=config, **kwargs)
    kernel = tuner.fn
    while not is_jit(kernel):
        kernel = kernel.fn
    vars(tuner)["do_bench"] = partial(_measure, kernel, target)
    try:
        return original(tuner, *args, config=config, **kwargs)
    finally:
        vars(tuner).pop("do_bench", None)


def check_disk_cache(original: Any, tuner: Any, key: Any, configs: Any, tune: Any) -> bool:
    if not _target_for(list(tuner.nargs.values())):
        return bool(original(tuner, key, configs, tune))
    tune()
    return False
