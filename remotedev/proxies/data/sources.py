"""A loader's data set and functions, as a worker has them."""

import os
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset

from ...protocol import library_settings
from ...protocol.loaders import Layout
from ...tensors.targets import Target
from ...wire.calls import CallAhead
from .. import calls
from ..modules import PROXIES
from ..pickling import Packer
from .asking import WorkerFunction
from .folders import folders_of
from .notes import Checker
from .packing import CannotMove, DataPacker, Fingerprinter, Package
from .paths import Paths

_SENT = "dataset", "collate_fn", "worker_init_fn"
_MOST_BYTES_COMPARED = 64 << 20  # At each batch.


def start(target: Target, function: str, *args: Any, draws: bool = False) -> calls.Started:
    """A late error of the program's is not for a loader to raise."""
    packer = Packer(PROXIES, target, lambda _: None)
    packer.draws = packer.follows_streams = draws
    return calls.start(packer, function, args, {}, watch=draws, kind=CallAhead)


class Source:
    def __init__(self, target: Target, *, has_own_files: bool) -> None:
        self.target, self._has_own_files = target, has_own_files
        self.far: Any = None
        self.holds_generator = False
        self._folders = folders_of(target.session)
        self._identity: object = None
        self._files: object = None

    def examine(self, arguments: dict[str, Any]) -> tuple[DataPacker, bytes]:
        """Find its paths. The result is for `send`."""
        self._paths = Paths(self._folders.copies)
        packer = DataPacker(self.target, self._paths)
        return packer, packer.pickle(_sent(arguments))

    @property
    def may_read_folder(self) -> bool:
        """`load_dataset` turns a folder into tables elsewhere, which hide where they came from."""
        return bool(self._paths.named or self._paths.table)

    def refresh(self) -> set[int]:
        return self._folders.refresh(self._paths.named)

    def checker(self) -> Checker:
        return Checker(dict(self._folders.copies), self._folders.listings())

    def send(self, arguments: dict[str, Any], packer: DataPacker, data: bytes) -> None:
        """Unless the worker has it as it is now."""
        package = packer.package(data)
        _check_surroundings(packer, arguments, package.size)
        self.holds_generator = packer.holds_generator
        copies, links = dict(self._folders.copies), dict(self._paths.links)
        places = self._folders.view(links), os.getcwd(), os.path.expanduser("~")
        layout = Layout(copies, links, *places, self._has_own_files)
        # The worker's copy may have mapped a file that a push has since replaced.
        identity, files = package.identity(), (layout, self.refresh())
        if (identity, files) != (self._identity, self._files):
            self._identity = self.far = None
            given = package.parts, tuple(layout), library_settings.current(), self.target.local
            started = start(self.target, "call", WorkerFunction("loaders:Source"), *given)
            try:
                self.far = calls.finish(started)
            except Exception as error:
                self.target.session.check()
                raise CannotMove(f"the worker cannot load it: {summary(error)}") from None
            self._identity, self._files = identity, files
        self.package = package
        self.sent = self.fingerprint(arguments)

    def fingerprint(self, arguments: dict[str, Any]) -> object:
        try:
            return Fingerprinter(self.target).of(_sent(arguments)), os.getcwd()
        except CannotMove:
            return object()

    def forget(self) -> None:
        self._identity = None

    def packed(self, indices: list[Any]) -> Package:
        packer = DataPacker(self.target, self._paths)
        return packer.package(packer.pickle(indices))


def _sent(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in _SENT}


def summary(error: BaseException) -> str:
    """Its last line but for the worker's traceback, which is where a loader's process puts it."""
    lines = str(error).partition("\n\nOn worker ")[0].strip().splitlines()
    last, name = lines[-1] if lines else "", type(error).__name__
    return last if last.startswith(name) else f"{name}: {last}"


def _check_surroundings(packer: DataPacker, arguments: dict[str, Any], size: int) -> None:
    """What a local process would see, and one on the worker would silently miss."""
    shares = packer.shares_memory or (packer.epochs and arguments["persistent_workers"])
    if shares and arguments["num_workers"]:
        raise CannotMove("its processes share memory with the program")
    if size > _MOST_BYTES_COMPARED and not arguments["num_workers"]:
        raise CannotMove(
            "with num_workers=0, its data set is too large to compare at each batch. Pass "
            "num_workers=1"
        )
    may_ask = isinstance(arguments["dataset"], IterableDataset) or "get_rank" in packer.names
    if may_ask and dist.is_available() and dist.is_initialized():
        raise CannotMove("it may ask torch.distributed for its rank, which only this process knows")
