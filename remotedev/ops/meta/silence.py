"""Drops the warnings of one thread. `warnings.catch_warnings` would drop those of all threads."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    silent = threading.get_ident()

    class OfThisThread(type):
        def __subclasscheck__(cls, _: type) -> bool:
            return threading.get_ident() == silent

    rule = "ignore", None, OfThisThread("AnyWarning", (Warning,), {}), None, 0
    # Not by `simplefilter`, after which every warning that was shown once would show again.
    filters: Any = warnings.filters
    try:
        filters.insert(0, rule)
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(rule)
