"""Moves a finished `DataLoader` to a worker, or says why it stays here."""

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from ...protocol.internals import tree_map
from ...tensors import targets
from ...tensors.targets import Target
from . import passes
from .packing import CannotMove
from .sources import Source

_said: set[tuple[type, str]] = set()  # A script may make a new loader for each epoch.


class Mover:
    """What one loader keeps between passes. It does not keep the loader alive."""

    def __init__(self, target: Target, *, is_asked_for: bool) -> None:
        """Unless it `is_asked_for`, a loader moves only if it names a folder that has a copy."""
        self.target, self._is_asked_for = target, is_asked_for
        self._source = Source(target, has_own_files=is_asked_for)
        self._reasons: list[str] = []  # For staying here.
        self._persistent: passes.Ahead | None = None

    def begin(self, loader: DataLoader[Any]) -> Iterator[Any] | None:
        """None if it has to run here."""
        if self._persistent is not None:
            self._source.refresh()
            return self._persistent.restart()
        if self._reasons:
            return None
        stay = _staying(self._reasons, type(loader.dataset))
        arguments = passes.arguments_of(loader)
        try:
            if self._is_asked_for and type(loader).__iter__ is not DataLoader.__iter__:
                raise CannotMove(f"{type(loader).__name__} has an __iter__ of its own")
            pickled = self._source.examine(arguments)
            if not (self._is_asked_for or self._source.may_read_folder):
                self._reasons.append("it names no folder")
                return None
            _check(loader)
            self._source.send(arguments, *pickled)
        except CannotMove as error:
            stay(str(error))
            return None
        place = placing(self.target) if self._is_asked_for else None
        if not loader.num_workers:
            return passes.InStep(loader, self._source, stay, place)
        batches = passes.Ahead(loader, self._source, stay, place).restart()
        self._persistent = batches if loader.persistent_workers else None
        return batches


def _staying(reasons: list[str], kind: type) -> Callable[[str], None]:
    def stay(reason: str) -> None:
        reasons.append(reason)
        if (kind, reason) not in _said:
            _said.add((kind, reason))
            warnings.warn(
                f"a DataLoader of {kind.__name__} runs on this machine, so its batches cross the "
                f"link. It cannot move to the worker, because {reason.rstrip('.')}.",
                RuntimeWarning,
                stacklevel=1,
            )

    return stay


def _check(loader: DataLoader[Any]) -> None:
    dataset = loader.dataset
    if _has_own_iterator(loader):
        raise CannotMove(f"{type(loader).__name__} has an iterator of its own")
    if isinstance(dataset, (IterDataPipe, MapDataPipe)):
        raise CannotMove("torch seeds and shards a DataPipe in this process")
    if any(on.type != "cpu" for on in (torch.get_default_device(), _device_of(loader.generator))):
        raise CannotMove("its generator or the default device is not the CPU")
    if isinstance(dataset, IterableDataset) and not loader.num_workers:
        if not inspect.isgeneratorfunction(dataset.__iter__):
            raise CannotMove("with num_workers=0, its data set's __iter__ must use yield")


def _has_own_iterator(loader: DataLoader[Any]) -> bool:
    """Whether a subclass has replaced one of the private methods by which torch iterates."""
    private = [n for n, each in vars(DataLoader).items() if n[0] == "_" != n[1] and callable(each)]
    return any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in private)


def _device_of(generator: torch.Generator | None) -> torch.device:
    return (generator or torch.default_generator).device


def placing(target: Target) -> Callable[[Any], Any]:
    def place(value: Any) -> Any:
        return value.to(target.local) if callable(getattr(value, "to", None)) else value

    return lambda batch: tree_map(place, batch)


class RemoteLoader:
    """Made by `dev.iterate(loader)`. It has the loader's length and attributes."""

    def __init__(self, index: int, loader: DataLoader[Any]) -> None:
        self._index, self._loader = index, loader

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        target = targets.resolve(self._index)
        batches = begin(self._loader, target, is_asked_for=True)
        return map(placing(target), self._loader) if batches is None else batches


_movers: weakref.WeakKeyDictionary[DataLoader[Any], dict[bool, Mover]] = weakref.WeakKeyDictionary()


def begin(loader: DataLoader[Any], target: Target, *, is_asked_for: bool) -> Iterator[Any] | None:
    """A pass over the loader on the worker, or None if it has to run here."""
    movers = _movers.setdefault(loader, {})
    if is_asked_for not in movers or movers[is_asked_for].target is not target:
        movers[is_asked_for] = Mover(target, is_asked_for=is_asked_for)
    return movers[is_asked_for].begin(loader)
