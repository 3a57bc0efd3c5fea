"""Makes a function's code from its source, for a Python that could not load its bytecode.

The whole statement around the function is compiled, and never run. So its closure, its mangled
names and `super()` come out as they did where it was defined.
"""

import ast
import collections
import dataclasses
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_FAR_LINE = 1 << 24


class Place(NamedTuple):
    filename: str
    flags: int  # Those of `from __future__`.
    name: str
    line: int
    rank: int  # Among the lambdas that start on that line.


def _within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _within(constant)


def _compiled(source: str | ast.Module, filename: str, flags: int) -> list[CodeType]:
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # As in a notebook.
    return list(_within(compile(source, filename, "exec", flags, dont_inherit=True)))


_cached = functools.lru_cache(maxsize=32)(_compiled)


def code_at(text: str, place: Place) -> CodeType | None:
    codes = _cached(text, place.filename, place.flags)
    found = [c for c in codes if (c.co_name, c.co_firstlineno) == (place.name, place.line)]
    if len(found) < 2:
        return found[0] if found and not place.rank else None
    # Their order differs between Pythons, so the one that is meant is told by moving it.
    tree = ast.parse(text)
    lambdas = [n for n in ast.walk(tree) if isinstance(n, ast.Lambda) and n.lineno == place.line]
    if place.rank >= len(lambdas):
        return None
    node = sorted(lambdas, key=lambda each: each.col_offset)[place.rank]
    node.lineno, node.end_lineno = _FAR_LINE, _FAR_LINE + 1
    moved = _compiled(tree, place.filename, place.flags)
    index = [code.co_firstlineno for code in moved].index(_FAR_LINE)
    return (codes if len(codes) == len(moved) else moved)[index]


def twin(name: str, fields: list[Any], options: dict[str, Any], member: str) -> Any:
    """A member that `dataclass` or `namedtuple` wrote, and so has no source, written again."""
    if "defaults" in options:
        return getattr(collections.namedtuple(name, fields, rename=True, **options), member)
    made = [
        (field, dataclasses.InitVar if is_argument else object, dataclasses.field(**details))
        for field, is_argument, details in fields
    ]
    return vars(dataclasses.make_dataclass(name, made, **options))[member]
