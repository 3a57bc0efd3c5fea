"""Compiles the core against the installed torch, once for each version of either."""

import sysconfig
from pathlib import Path

import torch

from ..protocol import toolchain
from ..protocol.listings import cache_folder

SOURCES = Path(__file__).with_name("csrc")


def library(*, retry: bool = False) -> Path:
    """A build that failed is tried again once the compiler has changed, or with `retry`."""
    files = {path.name: path.read_bytes() for path in sorted(SOURCES.iterdir())}
    del files["worker.cpp"]
    build = toolchain.against_torch("core", files, cache_folder())
    return build.run(f"its core for torch {torch.__version__}", retry=retry)


def extension(name: str, source: str) -> Path:
    """A module for this Python, from C++ that needs only Python's headers."""
    flags = ["-isystem", sysconfig.get_path("include"), *toolchain.shared_flags()]
    files, abi = {f"{name}.cpp": source.encode()}, sysconfig.get_config_var("SOABI")
    build = toolchain.Build(name, files, flags, cache_folder(), abi)
    return build.run(f"the module {name}", retry=True)
