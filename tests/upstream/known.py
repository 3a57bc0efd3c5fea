"""Reads `known.toml`, which lists the tests that do not pass, by reason."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import tomllib


class Group(NamedTuple):
    kind: str
    reason: str
    tests: list
    may_run: bool = True


_LISTED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
GROUPS = [Group(kind, **group) for kind, groups in _LISTED.items() for group in groups]


def group_of(name):
    """A pattern names a test by its class and its function."""
    name = name.partition("::")[2].replace("::", ".")
    return next((g for g in GROUPS if any(fnmatchcase(name, test) for test in g.tests)), None)
