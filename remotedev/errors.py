"""Faults of the link or the worker. An op's own error keeps its own type."""


class RemoteError(RuntimeError):
    """A remote device cannot do what was asked."""


class ConnectError(RemoteError):
    """A worker or one of its devices could not be reached."""


class WorkerLost(RemoteError):
    """A worker died, froze, was cut off or was closed, and its tensors are gone."""


for _kind in (RemoteError, ConnectError, WorkerLost):
    _kind.__module__ = "remotedev"
