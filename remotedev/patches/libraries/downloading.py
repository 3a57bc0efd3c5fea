"""For a library's function that brings many tensors here one by one: one wait serves them all."""

from collections.abc import Callable, Iterator
from typing import Any

from ...protocol.internals import tree_map
from ...transfer import downloads
from ..patch import Replace, around


def all_of(parameter: str, part: Callable[[Any], Any] = lambda value: value) -> Replace:
    """`parameter` is the function's first, and `part` gives the dict of tensors in it."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        def tensors() -> Iterator[Any]:  # Lazy, so that a call with local tensors pays nothing.
            found: list[Any] = []
            tree_map(found.append, [*part(args[0] if args else kwargs[parameter]).values()])
            yield from found

        return downloads.expecting(tensors(), lambda: original(*args, **kwargs))

    return around(call)
