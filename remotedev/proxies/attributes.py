"""Notices edits to the lists, dicts and arrays that were read from a `RemoteModule`."""

import sys
from collections.abc import Callable
from typing import Any

from ..errors import RemoteError
from . import objects

Key = tuple[int, str]  # A node's number, and the attribute's dotted name.


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) is numpy.ndarray and value.ndim > 0


def _contents(value: Any, other: Callable[[Any], Any]) -> Any:
    """A deep copy that can be compared. `other` stands for tensors and proxies."""
    if isinstance(value, dict):
        return [(_contents(k, other), _contents(v, other)) for k, v in value.items()]
    if isinstance(value, (list, tuple, set)):
        return [_contents(item, other) for item in value]
    if _is_array(value) or isinstance(value, bytearray):
        return memoryview(value).tobytes()
    return repr(value) if isinstance(value, (int, float, str, bytes)) else other(value)


class _Copy:
    def __init__(self, value: Any) -> None:
        self.value = value
        self.held: list[Any] = []  # Alive, so that their ids are not reused.
        self.exact = _contents(value, self._hold)
        self.outline = _contents(value, type)  # Each read makes new tensors and proxies.

    def _hold(self, item: Any) -> int:
        self.held.append(item)
        return id(item)


class Copies:
    """The latest copy of each attribute. An edit to one reaches the worker before the next call."""

    def __init__(self) -> None:
        self._copies: dict[Key, _Copy] = {}
        self._is_sending = False

    def lend(self, key: Key, value: Any) -> Any:
        earlier = self._copies.pop(key, None)
        if type(value) is objects.RemoteObject:  # Such as a config, which has lists of its own.
            objects.on_read(value, lambda name, read: self.lend((key[0], f"{key[1]}.{name}"), read))
        if not (isinstance(value, (list, tuple, dict, set, bytearray)) or _is_array(value)):
            return value
        copy = _Copy(value)
        if earlier and type(earlier.value) is type(value) and earlier.exact == copy.exact:
            copy = earlier  # As locally, two reads give one object.
        self._copies[key] = copy
        return copy.value

    def forget(self, key: Key) -> None:
        self._copies.pop(key, None)

    def are_edited(self) -> bool:
        return any(_contents(copy.value, id) != copy.exact for copy in self._copies.values())

    def send_edits(self, call: Callable[..., Any]) -> None:
        """`call` takes a node's number, the name of a worker function, and its arguments."""
        if self._is_sending:
            return
        self._is_sending = True
        try:
            for (number, name), copy in list(self._copies.items()):
                if _contents(copy.value, id) == copy.exact:
                    continue
                if _contents(call(number, "attribute", name)[1], type) != copy.outline:
                    self.forget((number, name))
                    raise RemoteError(
                        f"you edited a copy of the RemoteModule's {name!r}, but a call had changed "
                        "it on the worker since you read it. Read it again, and then edit it."
                    )
                call(number, "refill", name, copy.value)
                self._copies[number, name] = _Copy(copy.value)
        finally:
            self._is_sending = False
