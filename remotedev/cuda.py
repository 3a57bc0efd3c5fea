"""Starts CUDA mode, with those of its parts that call Python on the worker."""

import sys

from . import launching
from .connecting import cuda_devices
from .cuda_mode import environment
from .extensions import borrowed, installed
from .proxies.data import table as data


def as_cuda(*specs: str) -> None:
    """For the rest of this process and in its children, "cuda" means these devices.

    A spec with no device means all of its machine's GPUs. A new plain name is spawned here.
    """
    cuda_devices.use(specs)
    installed.guard()


def follow_plan() -> None:
    """In a Python that `remotedev run` started, or a child of one."""
    plan = launching.inherited()
    cuda_devices.follow_plan()
    installed.guard()
    if packages := plan.get(launching.FROM_WORKER):
        plan[launching.BORROWED] = list(map(borrowed.fetch, packages))
        sys.path[:0] = plan[launching.BORROWED]
        launching.export_plan(
            launching.inherited() | {launching.BORROWED: plan[launching.BORROWED]}
        )
        environment.keep_plan()
    if plan.get(launching.BORROWED):
        borrowed.watch_libraries()
    if folders := plan.get(launching.DATA_PLAN):
        data.follow_plan(folders, "specs" in plan)
