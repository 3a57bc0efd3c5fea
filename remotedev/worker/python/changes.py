"""Finds what a call changed in the objects that came by value, for the client to do to its own.

Both ends know each object by its number in the pickle's memo.
"""

import enum
import gc
import itertools
import operator
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...protocol import generators, internals
from ...wire.calls import Changes
from . import snapshots
from .snapshots import ATOMS, DEFINITIONS, Snapshot

_CONTAINERS = frozenset({list, dict, set, deque, OrderedDict, defaultdict, Counter})
_ABSENT = object()
_MOST_SEARCHED = 100_000


class Unreturnable(Exception):
    """A change that the client's object cannot be given. The text says what it is."""


def _same(before: Any, after: Any) -> bool:
    if before is None or len(before) != len(after):
        return before is None
    return all(map(operator.is_, before, after)) and (
        type(before) is list or all(map(operator.is_, before.values(), after.values()))
    )


def _is_bookkeeping(name: Any, value: Any) -> bool:
    """Python's own notes, and the hooks that Transformers installs at first use and marks so."""
    if isinstance(value, types.FunctionType) and value.__name__ == "output_capturing_hook":
        return True
    return type(name) is str and (
        name == "_output_capturing_hooks_installed" or name[:2] == name[-2:] == "__"
    )


class Watch:
    def __init__(self, memo: dict[int, Any], attachments: list[Any], copies: list[Any]) -> None:
        """`copies` are the attached tensors that were copied here for this call alone."""
        self._memo = memo  # Alive, so that no id is reused.
        found = {n: value for n, value in memo.items() if type(value) not in ATOMS}
        self._numbers = {id(value): number for number, value in found.items()}
        attached = set(map(id, attachments))
        unpickled = [value for value in found.values() if id(value) not in attached]
        self._types = [(value, type(value)) for value in unpickled]
        watched = list(filter(snapshots.is_a_copy, unpickled))
        owners = [value for value in watched if type(value) not in _CONTAINERS]
        # An object's table of attributes is watched as a part of that object.
        tables = {id(table) for v in owners if (table := snapshots.own_dict(v)) is not v}
        self._shared = self._numbers.keys() - tables
        self._before = {id(v): (v, self._take(v)) for v in watched if id(v) not in tables}
        self._copies = set(map(id, copies))
        # Containers that an object made for itself while it was unpickled have no number.
        self._private = {
            (id(owner), name): [(each, self._take(each)) for each in self._unnumbered(value)]
            for owner in owners
            for name, value in self._before[id(owner)][1].attributes.items()
            if type(value) in _CONTAINERS
            and id(value) not in self._numbers
            and not _is_bookkeeping(name, value)
        }
        self._made: dict[int, int] = {}
        self._unfilled: list[Any] = []
        self._edits: Changes = {"made": [], "edits": [], "lost": []}

    def _take(self, value: Any) -> Snapshot:
        return snapshots.take(value, self._shared)

    def _unnumbered(self, value: Any) -> Iterator[Any]:
        stack, seen = [value], set()
        while stack:
            value = stack.pop()
            is_new = id(value) not in self._numbers and id(value) not in seen
            if is_new and type(value) in _CONTAINERS:
                seen.add(id(value))
                yield value
                stack += value.values() if isinstance(value, dict) else value

    def describe(self, encode: Callable[[Any], Any]) -> Changes:
        """`encode` must ask `reference` first, and `check_separate` before it keeps an object."""
        self._edits["lost"] += [
            f"a {kind.__name__}: it became a {type(value).__name__}"
            for value, kind in self._types
            if type(value) is not kind
        ]
        refilled = defaultdict(set)
        for (owner, name), containers in self._private.items():
            if not all(_same(before.items, self._take(each).items) for each, before in containers):
                refilled[owner].add(name)
        for key, (value, before) in self._before.items():
            try:
                for edit in self._compare(value, before, refilled.get(key, ()), encode):
                    self._edits["edits"].append([["sent", self._numbers[key]], *edit])
                while self._unfilled:
                    made = self._unfilled.pop()
                    empty: Any = {} if isinstance(made, dict) else []
                    edit = self._items(made, empty, self._take(made).items, encode)
                    self._edits["edits"].append([["made", self._made[id(made)]], *edit])
            except Unreturnable as error:
                self._edits["lost"].append(f"a {type(value).__name__}: {error}")
        return self._edits

    def _compare(
        self, value: Any, before: Snapshot, refilled: Any, encode: Callable[[Any], Any]
    ) -> Iterator[list[Any]]:
        after = self._take(value)
        # What a class leaves out of its pickle, such as an open file, is not its state.
        is_as_pickled = before.pickled is not None and before.pickled == after.pickled
        if not is_as_pickled and (refilled or not _same(before.attributes, after.attributes)):
            old = {k: _ABSENT if k in refilled else v for k, v in before.attributes.items()}
            yield ["attributes", *_difference(old, after.attributes, encode)]
        if not _same(before.items, after.items):
            yield self._items(value, before.items, after.items, encode)
        if before.native != after.native:
            match after.native[0]:
                case "generator":
                    yield ["generator", encode(generators.state_of(value))]
                case "iterator" if before.native[1] > after.native[1]:
                    yield ["iterator", before.native[1] - after.native[1]]
                case "file":
                    text, position = after.native[1]
                    yield [
                        "file",
                        encode((None if text == before.native[1][0] else text, position)),
                    ]
                case "array":
                    yield ["array", encode(value.copy())]
                case _:
                    raise Unreturnable("compiled code holds its state")

    def _items(self, value: Any, old: Any, new: Any, encode: Callable[[Any], Any]) -> list[Any]:
        if isinstance(new, list):
            kept = sum(itertools.takewhile(bool, map(operator.is_, old, new)))
            kept = 0 if isinstance(value, set) else kept
            return ["sequence", len(old) - kept, [*map(encode, new[kept:])]]
        order = [key for key in old if key in new] + [key for key in new if key not in old]
        is_in_order = all(map(operator.is_, order, new))
        assigned, deleted = _difference(old if is_in_order else {}, new, encode, is_dict=True)
        if any(node[:1] == ["object"] for _, node in assigned if type(node) is list):
            for owner, _ in self._before.values():
                if isinstance(owner, torch.nn.Module):
                    tables = internals.own_children(owner), *internals.module_hooks(owner)
                    if any(value is table for table in tables):
                        raise Unreturnable(f"it gives a {type(owner).__name__} a child or a hook")
        return ["mapping", assigned, deleted if is_in_order else None]

    def reference(self, value: Any, encode: Callable[[Any], Any]) -> list[Any] | None:
        """How the client knows `value`, if its identity matters."""
        if id(value) in self._numbers and not isinstance(value, DEFINITIONS):
            is_code = isinstance(value, (types.MethodType, types.BuiltinFunctionType))
            if not is_code and type(value) is not tuple:
                return ["sent", self._numbers[id(value)]]
        if isinstance(value, enum.Enum) and id(type(value)) in self._numbers:
            if value.name in type(value).__members__:
                return ["member", self._numbers[id(type(value))], value.name]
        if type(value) not in _CONTAINERS:
            return None
        if id(value) not in self._made:
            detail: Any = value.maxlen if type(value) is deque else None
            if type(value) is defaultdict and (factory := value.default_factory):
                number = self._numbers.get(id(factory))
                detail = encode(factory) if number is None else ["factory sent", number]
            self._made[id(value)] = len(self._edits["made"])
            self._edits["made"].append([type(value).__name__, detail])
            self._unfilled.append(value)
            self._memo[-len(self._made)] = value
        return ["made", self._made[id(value)]]

    def check_separate(self, kept: Any) -> None:
        """An object that stays here must not hold a copy, which the next call would not share."""
        queue, seen = deque([kept]), {id(kept)}
        while queue and len(seen) < _MOST_SEARCHED:
            value = queue.popleft()
            if isinstance(value, (type, types.ModuleType)):
                continue
            if isinstance(value, types.FunctionType):
                held: Any = value.__closure__ or ()
            elif id(value) in self._copies or id(value) in self._before:
                raise Unreturnable(
                    f"it gained a {type(kept).__name__}, which can only stay on the worker, yet "
                    f"holds a {type(value).__name__} of yours"
                )
            else:
                held = () if isinstance(value, torch.Tensor) else gc.get_referents(value)
            queue += [each for each in held if type(each) not in ATOMS and id(each) not in seen]
            seen.update(map(id, held))


def _difference(
    old: dict[Any, Any], new: dict[Any, Any], encode: Callable[[Any], Any], is_dict: bool = False
) -> tuple[list[Any], list[Any]]:
    assigned = [
        [encode(key), encode(value)]
        for key, value in new.items()
        if old.get(key, _ABSENT) is not value
        and not _is_bookkeeping(None if is_dict else key, value)
    ]
    gone = [k for k in old if k not in new and (is_dict or not _is_bookkeeping(k, None))]
    return assigned, [*map(encode, gone)]
