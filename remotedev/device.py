"""`RemoteDevice`: a device of another process, accepted wherever torch takes a device."""

import os
from collections.abc import Callable, MutableMapping
from concurrent.futures import Future
from typing import Any, overload

import torch
from torch.utils.data import DataLoader

from .connecting.devices import postponed_index, target_of
from .proxies import calls
from .proxies.data.folders import folders_of
from .proxies.data.loaders import RemoteLoader
from .proxies.iterating import RemoteIterable
from .proxies.kept import Kept
from .proxies.modules import PROXIES
from .runtime.device_module import devices
from .tensors import targets
from .tensors.targets import TYPE


class RemoteDevice(str):
    """For example `RemoteDevice("worker1/cuda:0")` or `RemoteDevice("ssh://gpubox/cuda:0")`."""

    # torch.device cannot be subclassed, but torch takes the string "remote:N" for one.
    type = TYPE.name
    index: int  # type: ignore[assignment]
    worker: str
    device: torch.device

    def __new__(cls, spec: "str | torch.device") -> "RemoteDevice":
        if (index := postponed_index(spec)) is not None:
            return cls._numbered(index, *targets.promised()[index])
        target = target_of(spec)
        self = cls._numbered(target.index, target.session.name, target.device)
        target.names[id(self)], target.was_named = self, True
        return self

    @classmethod
    def _numbered(cls, index: int, worker: str, device: torch.device) -> "RemoteDevice":
        self = str.__new__(cls, f"{TYPE.name}:{index}")
        self.type, self.index, self.worker, self.device = TYPE.name, index, worker, device
        return self

    def synchronize(self) -> None:
        """Wait for all work issued so far, and raise any error that it caused."""
        devices.synchronize(self.index)

    def stats(self) -> dict[str, int]:
        """Counters of the worker's link: ops, messages, round_trips, bytes_sent, bytes_received."""
        return targets.resolve(self.index).session.stats()

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` on the worker, where remote tensors are real ones."""
        return calls.run(PROXIES, targets.resolve(self.index), fn, args, kwargs)

    def create(self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Build an object on the worker: a `RemoteObject`, or a `RemoteModule` for a module."""
        return calls.run(
            PROXIES, targets.resolve(self.index), factory, args, kwargs, result="proxy"
        )

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start `fn` on the worker, as `run` does, and leave it running."""
        target = targets.resolve(self.index)
        return calls.run(PROXIES, target, fn, args, kwargs, result="job")  # type: ignore[no-any-return]

    @property
    def kept(self) -> MutableMapping[str, Any]:
        """What the worker keeps, by name, for the next client that connects with `keep`."""
        return Kept(targets.resolve(self.index))

    def push(self, folder: "str | os.PathLike[str]") -> str:
        """Mirror a folder on the worker's machine, sending what changed. Returns its path there."""
        return folders_of(targets.resolve(self.index).session).push(folder)

    @overload
    def iterate(self, loader: DataLoader[Any], /) -> RemoteLoader: ...

    @overload
    def iterate(
        self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> RemoteIterable: ...

    def iterate(self, factory: Any, /, *args: Any, **kwargs: Any) -> RemoteIterable | RemoteLoader:
        """Run a `DataLoader` on the worker, or an iterable that `factory` builds there.

        The tensors of its items are on this device.
        """
        if isinstance(factory, DataLoader):
            if args or kwargs:
                raise TypeError("iterate takes no other arguments with a finished DataLoader")
            return RemoteLoader(self.index, factory)
        return RemoteIterable(targets.resolve(self.index), factory, args, kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.device

    def __eq__(self, other: object) -> bool:
        return isinstance(other, torch.device) and (other.type, other.index) == (
            TYPE.name,
            self.index,
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(torch.device(TYPE.name, self.index))

    def __repr__(self) -> str:
        return f"RemoteDevice('{self.worker}/{self.device}')"

    def __deepcopy__(self, _: object = None) -> "RemoteDevice":
        return self

    __copy__ = __deepcopy__

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        # Stock torch knows the device type by this name, so the pickle opens without remotedev.
        return torch.device, ("cuda" if TYPE.is_cuda else "privateuseone", self.index)

    def __enter__(self) -> "RemoteDevice":
        torch.device(self).__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        torch.device(self).__exit__(*details)
