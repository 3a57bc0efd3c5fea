"""Writes out, as one flat function, what a `Runner` does for a template that keeps coming."""

import itertools
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any

from ..protocol.templates import Slot, Template
from ..wire.messages import Op
from .store import Store, interned

_OUTPUT = """
    x = {result}
    if x is not None and x.dtype is {dtype} and x.shape == {shape} and x.stride() == {strides}:
        table[c[{position}]] = {meta}, x
    else:
        table[c[{position}]] = conform(x, {meta}, {opaque})"""


class _Irregular(Exception):
    """It has an argument that is not worth writing out."""


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, f"<{__name__}>", "exec")


def unrolled(
    template: Template, store: Store, is_one_tensor: bool, **names: Any
) -> Callable[[Op], None] | None:
    """`names` are the runner's `function`, `conform` and `leaves_of`. No value becomes source."""
    names |= {"table": store.table, "get": store.table.get, "view": store.view}
    positions = itertools.count(1)

    def named(value: Any) -> str:
        names[name := f"k{len(names)}"] = value
        return name

    def argument(kind: int, detail: Any) -> str:
        if kind == Slot.CONSTANT:
            return named(detail)
        if kind == Slot.LIST:
            return f"[{', '.join(argument(*slot) for slot in detail)}]"
        value = f"c[{next(positions)}]"
        if kind == Slot.VALUE:
            return value
        if kind != Slot.TENSOR:
            raise _Irregular
        meta = named(interned(detail))
        return f"(e[1] if (e := get({value})) and e[0] is {meta} else view({value}, {meta}))"

    try:
        words = [argument(*slot) for slot in template.args]
        pairs = [f"{named(key)}: {argument(*slot)}" for key, slot in template.kwargs.items()]
    except _Irregular:
        return None
    call = f"function({', '.join(words + [f'**{{{pair}}}' for pair in pairs])})"
    source = f"def run(c):\n    r = {call if is_one_tensor else f'leaves_of({call})'}"
    for index, meta, opaque in template.outputs or ():
        source += _OUTPUT.format(
            result="r" if is_one_tensor else f"r[{index:d}]",
            position=next(positions),
            meta=named(interned(meta)),
            opaque=bool(opaque),
            **dict(zip(("dtype", "shape", "strides"), map(named, meta), strict=False)),
        )
    exec(_compiled(source), names)
    return names.pop("run")  # type: ignore[no-any-return]
