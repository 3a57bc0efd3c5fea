"""Puts back earlier values. The journal holds them weakly, and a failing worker keeps them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..protocol.tensors import HANDLE_MASK, TensorMeta, disassemble, has_parts, meta_of
from ..session.handles import live
from ..session.session import Session
from ..tensors import sparse, storage
from ..tensors.targets import Target
from ..wire.messages import ErrorEffects, Restore

ABSENT = object()  # The value of a key that a dict lacks.
WHOLE = object()  # The key of all of a list, or of a CPU scalar's value.
_SCALARS = frozenset({bool, int, float})


class Saved(NamedTuple):
    """A remote tensor that does not keep its memory alive."""

    target: Target
    form: Any  # None for a dense one.
    places: tuple[tuple[int, TensorMeta], ...]

    @property
    def handles(self) -> list[int]:
        return [address & HANDLE_MASK for address, _ in self.places]


def saved_dense(value: Any) -> Saved | None:
    """A quick `saved`, for an ordinary remote tensor with elements. None for anything else."""
    if type(value) is not Tensor or value.is_cpu or has_parts(value):
        return None
    entry = live.get((address := value.data_ptr()) & HANDLE_MASK)
    return Saved(entry.owner, None, ((address, meta_of(value)),)) if entry else None


def saved(value: Any, session: Session) -> Any:
    """A value as the journal of `session` holds it."""
    if not isinstance(value, Tensor) or storage.session_of(value) is not session:
        return value
    form, parts = disassemble(value) if has_parts(value) else (None, [value])
    places = tuple([(storage.address_of(part), meta_of(part)) for part in parts])
    return Saved(live[places[0][0] & HANDLE_MASK].owner, form, places)


class Undo:
    """Goes back through changes on paper, since the values in between may be gone."""

    def __init__(self, session: Session, damage: ErrorEffects) -> None:
        self.session, self.position = session, damage["position"]
        self.older, self.unwritten = dict(damage["older"]), dict(damage["unwritten"])
        self.made, self.failed = set(damage["made"]), set(damage["failed"])
        self.lost_good_writes = bool(damage["independent_writes"])
        self._planned: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        self._storages: dict[int, Any] = {}

    def handles(self, value: Any) -> list[int]:
        value = saved(value, self.session)
        return value.handles if type(value) is Saved else []

    def has_failed(self, value: Any) -> bool:
        return not self.failed.isdisjoint(self.handles(value))

    def is_older(self, value: Any) -> bool:
        """True for all that is not on this worker."""
        return all(handle in self.older for handle in self.handles(value))

    def value_at(self, place: Any, key: Any) -> Any:
        """What it will hold once the plan so far is carried out."""
        if planned := self._planned.get(_slot(place, key)):
            return planned[2]
        if key is WHOLE:
            return place.item() if isinstance(place, Tensor) else place
        return place.get(key, ABSENT)

    def revert(self, place: Any, key: Any, old: Any, new: Any) -> None:
        """Plan to put `old` back, unless the program has changed `new` since."""
        if self._is_same(self.value_at(place, key), new, key is WHOLE):
            self._planned[_slot(place, key)] = place, key, old

    def _is_same(self, one: Any, other: Any, by_items: bool = False) -> bool:
        if by_items and isinstance(one, list):
            return len(one) == len(other) and all(map(self._is_same, one, other))
        one, other = saved(one, self.session), saved(other, self.session)
        is_comparable = type(one) is type(other) and (type(one) in _SCALARS or type(one) is Saved)
        return one is other or (is_comparable and one == other)

    def carry_out(self) -> None:
        for place, key, old in self._planned.values():
            if key is WHOLE and isinstance(place, Tensor):
                place.data.fill_(old)
            elif key is WHOLE:
                if all(map(self.is_older, old)):
                    place[:] = map(self.restored, old)
            elif old is ABSENT:
                place.pop(key, None)
            elif self.is_older(old):
                place[key] = self.restored(old)

    def restored(self, value: Any) -> Any:
        """For a value that is older than the failure."""
        if type(value) is not Saved:
            return value
        with torch.inference_mode(False):
            parts = [self._tensor(value.target, *place) for place in value.places]
            return sparse.assembled(value.form, parts) if value.form else parts[0]

    def _tensor(self, target: Target, address: int, meta: TensorMeta) -> Tensor:
        handle = address & HANDLE_MASK
        if handle not in self._storages:
            entry = live.get(handle)
            if entry is None or (found := storage.storage_at(handle, entry)) is None:
                made: list[int] = []
                found = storage.new_storage(target, self.older[handle], made)
                self.session.submit(Restore(made[0], handle))
                self.older[made[0]] = self.older[handle]
            self._storages[handle] = found
        offset = (address - handle) // meta[0].itemsize
        return storage.tensor_over(target, self._storages[handle], offset, meta)


def _slot(place: Any, key: Any) -> tuple[int, Any]:
    return id(place), id(key) if isinstance(key, Tensor) else key
