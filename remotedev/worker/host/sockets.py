"""The Unix sockets of this user's daemons. Each is in a folder that only the user can enter.

A caller sends one line of JSON, perhaps with its standard streams, and gets one back. Every
version of remotedev must keep to that, so that it can list, stop and refuse the others' workers.
"""

import contextlib
import fcntl
import glob
import hashlib
import json
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any

_PATH = "/tmp/remotedev-{}/socket"  # A home folder may be shared by several machines.
_PATIENCE = 10.0


def home() -> str:
    """People who share a login are told apart by it."""
    return os.path.expanduser("~")


def path_for(name: str) -> str:
    key = json.dumps([os.geteuid(), home(), name]).encode()
    return _PATH.format(hashlib.sha256(key).hexdigest()[:16])


def _is_private(folder: os.stat_result) -> bool:
    return folder.st_uid == os.geteuid() and not folder.st_mode & 0o077


def own_paths() -> Iterator[str]:
    for path in glob.glob(_PATH.format("*")):
        with contextlib.suppress(OSError):
            if _is_private(os.lstat(os.path.dirname(path))):
                yield path


class Listener:
    def __init__(self, path: str) -> None:
        """Raises BlockingIOError if a live daemon has the path."""
        self._path, folder = path, os.path.dirname(path)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        with contextlib.ExitStack() as undo:
            self._lock = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
            undo.callback(os.close, self._lock)
            if not _is_private(os.fstat(self._lock)):
                raise PermissionError(f"{folder} is not this user's alone")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(self._lock), os.lstat(folder)):
                raise BlockingIOError  # Its daemon has just removed it, and another made it anew.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)  # Of a daemon that was killed.
            self.socket = undo.enter_context(socket.socket(socket.AF_UNIX))
            self.socket.bind(path)
            self.socket.listen()
            undo.pop_all()

    def disown(self) -> None:
        self.socket.close()
        os.close(self._lock)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
            os.rmdir(os.path.dirname(self._path))
        self.disown()


def send(peer: socket.socket, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    data = json.dumps(message).encode() + b"\n"
    sent = socket.send_fds(peer, [data], descriptors) if descriptors else 0
    if data[sent:]:
        peer.sendall(data[sent:])


def receive(peer: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Raises OSError if no whole message comes."""
    data, descriptors, _, _ = socket.recv_fds(peer, 1 << 16, 3)
    try:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        while data[:1] == b"{" and not data.endswith(b"\n") and (more := peer.recv(1 << 16)):
            data += more
        return dict(json.loads(data)), descriptors
    except (OSError, TypeError, ValueError):
        for descriptor in descriptors:
            os.close(descriptor)
        raise ConnectionError("no whole message came") from None


def ask(path: str, request: dict[str, Any], descriptors: Sequence[int] = ()) -> dict[str, Any]:
    """If the answer says "wait", it returns only once the daemon has hung up."""
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.settimeout(_PATIENCE)
        daemon.connect(path)
        send(daemon, request, descriptors)
        answer = receive(daemon)[0]
        if answer.get("wait"):
            daemon.settimeout(None)
            daemon.recv(1)
        return answer
