"""Finds the source of the user's code, for a worker whose Python has another minor version."""

import __future__

import ast
import dataclasses
import functools
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ..wire.source_code import Place, code_at

_FUTURE = __future__.annotations.compiler_flag
_OF_FIELDS = "default", "default_factory", "init", "repr", "hash", "compare", "kw_only"
_OF_DATACLASSES = "init", "repr", "eq", "order", "unsafe_hash", "frozen"
_WRITTEN = "init repr eq lt le gt ge hash setattr delattr new".split()


@functools.lru_cache(maxsize=32)
def _statements(text: str) -> list[tuple[int, int]]:
    """The first and last line of each. Those that share a line count as one."""
    spans: list[tuple[int, int]] = []
    for node in ast.parse(text).body:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        if spans and first <= spans[-1][1]:
            first = spans.pop()[0]
        spans.append((first, node.end_lineno or first))
    return spans


def source_of(code: CodeType) -> tuple[str, Place] | None:
    """Only text that compiles to this very code will do: its file may have been edited since."""
    line = code.co_firstlineno
    for _ in range(2):
        lines = linecache.getlines(code.co_filename)
        whole = "".join(lines)
        try:
            first, last = next(span for span in _statements(whole) if span[0] <= line <= span[1])
            text = "\n" * (first - 1) + "".join(lines[first - 1 : last])
            for rank in range(lines[line - 1].count("lambda") or 1):
                place = Place(code.co_filename, code.co_flags & _FUTURE, code.co_name, line, rank)
                # A notebook compiles each statement alone, which can change the bytecode.
                if any(code_at(each, place) == code for each in (text, whole)):
                    return text, place
        except (StopIteration, SyntaxError):
            pass
        linecache.checkcache(code.co_filename)  # Its module may have been reloaded.
    return None


def written_again(name: str, fields: list[Any], options: dict[str, Any], member: str) -> Any:
    """Stands, in a pickle, for `wire.source_code.twin`."""
    raise NotImplementedError


class _Written:
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> Any:
        return written_again, self._arguments


def _fields(kind: Any) -> Iterator[Any]:
    real, arguments = dataclasses.fields(kind), inspect.signature(kind.__init__).parameters
    for name, field in kind.__dataclass_fields__.items():
        if field in real or name in arguments:
            details = {each: getattr(field, each) for each in _OF_FIELDS}
            given = {k: v for k, v in details.items() if v is not dataclasses.MISSING}
            yield name, field not in real, given


def replace_written(kind: Any, members: dict[str, Any]) -> None:
    """Among a class's members, has the worker write what `dataclass` or `namedtuple` wrote here."""
    if "__dataclass_params__" in members:
        options = {each: getattr(kind.__dataclass_params__, each) for each in _OF_DATACLASSES}
        options["namespace"] = dict.fromkeys({"__post_init__"} & set(dir(kind)))
        recipe = kind.__name__, list(_fields(kind)), options
        members.pop("__replace__", None)  # Before 3.13, nothing has it or calls it.
        for name in "__dataclass_params__", "__dataclass_fields__":
            members[name] = _Written(*recipe, name)
    elif issubclass(kind, tuple) and "_field_defaults" in members:
        recipe = kind.__name__, kind._fields, {"defaults": list(kind._field_defaults.values())}
    else:
        return
    for name in members.keys() & map("__{}__".format, _WRITTEN):
        code = getattr(inspect.unwrap(getattr(kind, name)), "__code__", None)
        if code and code.co_filename == "<string>":
            members[name] = _Written(*recipe, name)
