"""A loader's data set and functions, as a worker has them."""

import os
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset

from ...errors import RemoteError
from ...tensors.targets import Target
from ...wire.calls import CallAhead
from .. import calls
from ..modules import PROXIES
from ..pickling import Packer
from .asking import WorkerFunction
from .folders import folders_of
from .packing import CannotMove, DataPacker, Package
from .paths import Paths

_SENT = "dataset", "collate_fn", "worker_init_fn"
_BYTES_CHECKED_PER_BATCH = 1 << 17


def start(target: Target, function: str, *args: Any, draws: bool = False) -> calls.Started:
    """A late error of the program's is not for a loader to raise."""
    packer = Packer(PROXIES, target, lambda _: None)
    packer.draws = packer.follows_streams = draws
    return calls.start(packer, function, args, {}, watch=draws, kind=CallAhead)


def changed_late(who: str) -> RemoteError:
    return RemoteError(
        f"{who} changed a DataLoader's data set in the middle of a pass on the worker, so its "
        "batches may differ from local ones. Give the loader num_workers=1, with which such a "
        "change has no effect here either, or run it without --data or dev.iterate."
    )


class Source:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.far: Any = None
        self.check_interval = 1  # In batches. A large data set takes long to compare.
        self.is_verified = True  # Whether its copy is known not to have changed itself.
        self._folders = folders_of(target.session)
        self._identity: object = None
        self._files: object = None

    def examine(self, arguments: dict[str, Any]) -> tuple[DataPacker, bytes]:
        """Find its paths. The result is for `send`."""
        self.verify()
        self._paths = Paths(self._folders.copies, self._folders.view({}))
        return self._pickled(arguments)

    @property
    def names_folder(self) -> bool:
        return bool(self._paths.named)

    def refresh(self) -> set[int]:
        return self._folders.refresh(self._paths.named)

    def send(self, arguments: dict[str, Any], packer: DataPacker, data: bytes) -> None:
        """Unless the worker has it as it is now."""
        if not arguments["num_workers"]:  # It will be compared, and pickling left notes in classes.
            packer, data = self._pickled(arguments)
        package = packer.package(data)
        _check_surroundings(packer, arguments)
        view = self._folders.view(self._paths.links)
        # The worker's copy may have mapped a file that a push has since replaced.
        identity, files = (package.identity(), os.getcwd()), (view, self.refresh())
        if (identity, files) != (self._identity, self._files):
            self._identity = self.far = None
            given = package.parts, view, os.getcwd(), self.target.local
            started = start(self.target, "call", WorkerFunction("loaders:Source"), *given)
            try:
                self.far = calls.finish(started)
            except Exception as error:
                self.target.session.check()
                raise CannotMove(f"the worker cannot load it: {summary(error)}") from None
            self._identity, self._files = identity, files
            self.check_interval = 1 + package.size // _BYTES_CHECKED_PER_BATCH

    def _pickled(self, arguments: dict[str, Any]) -> tuple[DataPacker, bytes]:
        packer = DataPacker(self.target, self._paths)
        return packer, packer.pickle({name: arguments[name] for name in _SENT})

    def is_current(self, far: Any, arguments: dict[str, Any]) -> bool:
        """Whether `far` is a copy of the data set as it is now."""
        if far is not self.far:
            return False
        try:
            packer, data = self._pickled(arguments)
            return (packer.package(data).identity(), os.getcwd()) == self._identity
        except CannotMove:
            return False

    def verify(self) -> None:
        if not self.is_verified:
            is_unchanged = calls.finish(start(self.target, "method", self.far, "is_unchanged"))
            self.is_verified = True
            if not is_unchanged:
                self.forget()
                raise changed_late("loading")

    def forget(self) -> None:
        self._identity, self.is_verified = None, True

    def packed(self, indices: list[Any]) -> Package:
        packer = DataPacker(self.target, self._paths)
        return packer.package(packer.pickle(indices))


def summary(error: BaseException) -> str:
    """Its last line but for the worker's traceback, which is where a loader's process puts it."""
    lines = str(error).partition("\n\nOn worker ")[0].strip().splitlines()
    last, name = lines[-1] if lines else "", type(error).__name__
    return last if last.startswith(name) else f"{name}: {last}"


def _check_surroundings(packer: DataPacker, arguments: dict[str, Any]) -> None:
    """What a local process would see, and one on the worker would silently miss."""
    if packer.variables:
        raise CannotMove(
            f"its code reads ${min(packer.variables)}. Read that when the data set is made"
        )
    if packer.shares_memory and arguments["persistent_workers"]:
        raise CannotMove("its persistent processes share memory with the program")
    may_ask = isinstance(arguments["dataset"], IterableDataset) or "get_rank" in packer.names
    if may_ask and dist.is_available() and dist.is_initialized():
        raise CannotMove("it may ask torch.distributed for its rank, which only this process knows")
