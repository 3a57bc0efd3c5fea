"""A plugin for pytest. It keeps the tests that use CUDA, and writes down how each one ends."""

import json
import zlib

import pytest
import torch

from .known import group_of


def pytest_addoption(parser):
    parser.addoption("--outcomes", help="the file that gets a line for each test")
    parser.addoption("--one-in", type=int, default=1)
    parser.addoption("--with-known", action="store_true")


def pytest_sessionstart():
    from torch.testing._internal import common_device_type, common_mkldnn, common_utils

    common_device_type._has_sufficient_memory = lambda *_: False  # These take up to 80 GB.
    # The tests are older than this torch's helpers, two of which have changed since.
    common_mkldnn.bf32_on_and_off = common_mkldnn.reduced_f32_on_and_off
    serial = common_utils.serialTest
    common_utils.serialTest = lambda given=True: given if callable(given) else serial(given)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A late error fails the test that caused it, and not the next one."""
    try:
        return (yield)
    finally:
        torch.cuda.synchronize()


def pytest_collection_modifyitems(config, items):
    def is_wanted(name):
        is_in_slice = zlib.crc32(name.encode()) % config.option.one_in == 0
        return is_in_slice and ("cuda" in name.lower() or "GPU" in name)

    items[:] = [item for item in items if is_wanted(item.nodeid)]
    for item in items:
        # Some of these would take all of the machine's memory.
        if (group := group_of(item.nodeid)) and not (config.option.with_known and group.may_run):
            item.add_marker(pytest.mark.skip("known"))


class Recorder:
    def __init__(self, path):
        self._path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            with open(self._path, "a") as file:
                print(json.dumps([report.nodeid, report.outcome, report.longreprtext]), file=file)

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config.option.outcomes))
