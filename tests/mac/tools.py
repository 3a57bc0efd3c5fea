"""Installs a cross-compiler, a reader of Mach-O files and a Mac's torch, under build/."""

import shutil
import subprocess
import sys
from pathlib import Path

WORK = Path(__file__).parents[2] / "build/mac"
MACOS = 14


def _install(folder, *arguments):
    if not folder.exists():
        draft = folder.with_name(f"{folder.name}.part")
        shutil.rmtree(draft, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        flags = ["--no-deps", "--no-compile", "--only-binary=:all:", "--target", draft]
        subprocess.run([*pip, *flags, *arguments], check=True)
        draft.rename(folder)
    return folder


def install_tools():
    """Returns the path of zig, and makes lief importable."""
    folder = _install(WORK / "tools", "ziglang==0.17.1", "lief==1.0.0")
    sys.path.append(str(folder))
    return folder / "ziglang/zig"


def install_torch(version):
    platform = "--platform", f"macosx_{MACOS}_0_arm64", "--python-version", "3.11"
    return _install(WORK / f"torch-{version}", *platform, f"torch=={version}") / "torch"
