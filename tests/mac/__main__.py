"""python -m tests.mac [VERSION ...]: builds the core against each version's Mac wheel of torch."""

import argparse
import os
import subprocess
import sys
from unittest import mock

import torch

from remotedev.native import build
from remotedev.protocol import toolchain
from remotedev.protocol.internals import torch_version

from . import tools


def flags_on_a_mac(folder, version):
    with (
        mock.patch.object(sys, "platform", "darwin"),
        mock.patch.object(toolchain, "_TORCH", folder),
        mock.patch.object(toolchain, "torch_version", return_value=torch_version(version)),
    ):
        return toolchain.compile_flags(), toolchain.link_flags()


def build_core(zig, folder, version):
    def run(driver, *arguments):
        caches = {f"ZIG_{kind}_CACHE_DIR": str(tools.WORK / "zig") for kind in ("GLOBAL", "LOCAL")}
        command = [zig, driver, "-target", f"aarch64-macos.{tools.MACOS}.0", *arguments]
        subprocess.run(command, env=os.environ | caches, check=True)

    compile_flags, link_flags = flags_on_a_mac(folder, version)
    unit, core = folder.with_name("core.o"), folder.with_name("core.so")
    as_apples_clang = "-g0", "-UNDEBUG", "-fPIC"  # Zig's defaults differ.
    source = build.SOURCES / "core.cpp"
    run("c++", toolchain.OPTIMIZATION, *as_apples_clang, *compile_flags, "-c", source, "-o", unit)
    run("cc", unit, "-o", core, *link_flags)  # As C++, zig would link in a libc++ of its own.
    return core


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.mac", description=__doc__)
    parser.add_argument("versions", nargs="*", default=[torch.__version__.partition("+")[0]])
    versions, zig = parser.parse_args().versions, tools.install_tools()
    from . import symbols  # It needs the tools.

    has_failed = False
    for version in versions:
        folder = tools.install_torch(version)
        core = build_core(zig, folder, version)
        problems = [*symbols.problems_of_core(core), *symbols.problems_of_torch(folder)]
        for line in problems or ["the core compiles and links for arm64 macOS"]:
            print(f"torch {version}: {line}")
        has_failed |= bool(problems)
    return has_failed


sys.exit(main())
