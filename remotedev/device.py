"""`RemoteDevice`: a device of another process, accepted wherever torch takes a device."""

from collections.abc import Callable
from typing import Any

import torch

from . import specs, workers
from .backend import targets
from .backend.registration import register
from .backend.targets import TYPE, Target
from .errors import ConnectError
from .proxies import calls, compile


class RemoteDevice(str):
    """For example `RemoteDevice("worker1/cuda:0")` or `RemoteDevice("ssh://gpubox/cuda:0")`."""

    # torch.device cannot be subclassed, but torch takes the string "remote:N" for one.
    type = TYPE
    index: int  # type: ignore[assignment]
    worker: str
    device: torch.device

    def __new__(cls, spec: "str | torch.device") -> "RemoteDevice":
        target = target_of(spec)
        self = super().__new__(cls, str(target.local))
        self.index, self.worker, self.device = target.index, target.session.name, target.device
        target.names[id(self)] = self
        return self

    def synchronize(self) -> None:
        """Wait for all work issued so far, and raise any error that it caused."""
        targets.resolve(self.index).session.synchronize()

    def stats(self) -> dict[str, int]:
        """Counters of the worker's link: ops, messages, round_trips, bytes_sent, bytes_received."""
        return targets.resolve(self.index).session.stats()

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` on the worker, where remote tensors are real ones."""
        return calls.run(targets.resolve(self.index), fn, args, kwargs)

    def create(self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Build an object on the worker: a `RemoteObject`, or a `RemoteModule` for a module."""
        return calls.run(targets.resolve(self.index), factory, args, kwargs, keep_result=True)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.device

    def __eq__(self, other: object) -> bool:
        return isinstance(other, torch.device) and (other.type, other.index) == (TYPE, self.index)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(torch.device(TYPE, self.index))

    def __repr__(self) -> str:
        return f"RemoteDevice('{self.worker}/{self.device}')"

    def __deepcopy__(self, _: object = None) -> "RemoteDevice":
        return self

    __copy__ = __deepcopy__

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        # Stock torch knows the device type by this name, so the pickle opens without remotedev.
        return torch.device, ("privateuseone", self.index)

    def __enter__(self) -> "RemoteDevice":
        torch.device(self).__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        torch.device(self).__exit__(*details)


def target_of(spec: "str | torch.device") -> Target:
    if not isinstance(spec, (str, torch.device)):
        raise TypeError(f'a device spec is a string like "worker1/cuda:0", not {spec!r}')
    if isinstance(spec, torch.device) or spec.strip().startswith(f"{TYPE}:"):
        return targets.resolve(str(spec).strip())
    parsed = specs.parse(spec)
    session = workers.session_for(parsed)
    facts = session.connection.facts
    if parsed.device not in facts["devices"]:
        facts["devices"] = session.ask("devices")
    if parsed.device not in facts["devices"]:
        raise ConnectError(
            f"worker {session.name!r} has no device {parsed.device}. It has: "
            f"{', '.join(facts['devices'])}. Choose one of those, or check its torch "
            f"({facts['torch']}), its driver and CUDA_VISIBLE_DEVICES."
        )
    register()
    compile.offer_backend()
    return targets.target_for(session, torch.device(parsed.device))
