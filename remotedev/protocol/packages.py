"""Tells whether both ends have the same copy of a package."""

import hashlib
import importlib.util
import os
from pathlib import Path


def files_of(package: str) -> dict[str, Path]:
    """Its source and compiled files, by their names within it. This imports nothing."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return {}
    if spec is None:
        return {}
    if not spec.submodule_search_locations:
        return {os.path.basename(spec.origin): Path(spec.origin)} if spec.origin else {}
    return {
        path.relative_to(folder).as_posix(): path
        for folder in spec.submodule_search_locations
        for path in Path(folder).rglob("*")
        if path.suffix in (".py", ".so", ".pyd") and path.is_file()
    }


def digest_of(package: str) -> str | None:
    """Of its Python files, since compiled ones differ between machines. None if it is missing."""
    files, digest = files_of(package), hashlib.sha256()
    for name in sorted(name for name in files if name.endswith(".py")):
        digest.update(f"\0{name}\0".encode() + files[name].read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest() if files else None
