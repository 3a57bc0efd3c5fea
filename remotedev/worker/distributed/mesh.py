"""A plain connection between each two workers of a group.

It finds the addresses that work, carries what the engines need to meet, and later shows a death
at once, which they may not. Only a caller that has a secret from the clients' links gets in.
"""

import contextlib
import json
import os
import secrets
import select
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ... import interfaces

_CONNECT_SECONDS = 15.0
_LEAVING = b"\n"


def describe_host() -> dict[str, Any]:
    machine = socket.gethostname()
    with contextlib.suppress(OSError):  # Containers on one kernel have a loopback each.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        machine = f"{boot} {os.readlink('/proc/self/ns/net')}"
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    addresses = [
        address
        for name, address in interfaces.addresses().items()
        if not address.startswith("127.") and (name in chosen or chosen == [""])
    ]
    return {"machine": machine, "addresses": addresses}


class Mesh:
    def __init__(self, is_local: bool, heartbeat: float) -> None:
        self.lost: dict[int, str] = {}  # By rank.
        self._heartbeat = heartbeat
        self._listener = socket.create_server(
            (interfaces.LOOPBACK if is_local else "", 0), backlog=1024
        )
        self.published: dict[str, bytes] = {}  # By any worker of the group.
        self._password, self._token = secrets.token_hex(16), secrets.token_hex(16)
        self._accepted: list[socket.socket] = []
        self._dialled: dict[socket.socket, int] = {}
        self._sending = threading.RLock()
        port = self._listener.getsockname()[1]
        self.endpoint = {"port": port, "password": self._password, "token": self._token}
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                caller = self._listener.accept()[0]
                threading.Thread(target=self._admit, args=(caller,), daemon=True).start()

    def _admit(self, caller: socket.socket) -> None:
        with contextlib.suppress(OSError):
            caller.settimeout(_CONNECT_SECONDS)
            if secrets.compare_digest(caller.recv(64), self._password.encode()):
                self._accepted.append(caller)
                return caller.sendall(self._token.encode())
        caller.close()

    def publish(self, key: str, value: bytes) -> None:
        self.published[key] = value
        with self._sending:
            for line in self._accepted.copy():
                with contextlib.suppress(OSError):  # The watcher reports a loss.
                    line.sendall(json.dumps([key, value.hex()]).encode() + b"\n")

    def probe(self, peers: dict[int, dict[str, Any]]) -> list[list[Any]]:
        """For each address of each peer: its rank, the address, and any problem."""

        def attempt(rank: int, address: str) -> list[Any]:
            try:
                line = socket.create_connection((address, peers[rank]["port"]), _CONNECT_SECONDS)
                line.sendall(peers[rank]["password"].encode())
                if line.recv(64).decode(errors="replace") != peers[rank]["token"]:
                    line.close()
                    raise OSError("another machine has that address")
            except OSError as error:
                return [rank, address, error.strerror or str(error)]
            self._dialled[line] = rank
            return [rank, address, ""]

        places = [(rank, address) for rank, peer in peers.items() for address in peer["addresses"]]
        with ThreadPoolExecutor(max(1, len(places))) as pool:
            return list(pool.map(lambda place: attempt(*place), places))

    def watch(self, on_loss: Callable[[], None]) -> None:
        """Every peer has got through by now, so it stops listening."""
        self._stop_listening()
        pause = max(1, int(self._heartbeat / 9))
        for line in self._dialled:  # The kernel answers these, however busy the peer is.
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in {"KEEPIDLE": pause, "KEEPINTVL": pause, "KEEPCNT": 5}.items():
                if option := getattr(socket, f"TCP_{name}", None):
                    line.setsockopt(socket.IPPROTO_TCP, option, value)
        threading.Thread(target=self._watch, args=(on_loss,), daemon=True).start()

    def _watch(self, on_loss: Callable[[], None]) -> None:
        lines, poller = {line.fileno(): line for line in self._dialled}, select.poll()
        for descriptor in lines:
            poller.register(descriptor, select.POLLIN)
        unread = dict.fromkeys(lines, b"")
        while lines:
            for descriptor, _ in poller.poll():
                line, loss = lines[descriptor], "it died, or lost another worker"
                try:
                    data = line.recv(1 << 16)
                except OSError:
                    data, loss = b"", "it cannot be reached any more"
                *entries, unread[descriptor] = (unread[descriptor] + data).split(b"\n")
                for key, value in map(json.loads, filter(None, entries)):
                    self.published[key] = bytes.fromhex(value)
                if not (data and all(entries)):  # An empty line says that it is leaving.
                    poller.unregister(descriptor)
                    lines.pop(descriptor).close()
                if not data:
                    self.lost[self._dialled[line]] = loss
                    on_loss()

    def _stop_listening(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def close(self, *, in_good_order: bool) -> None:
        self._stop_listening()
        while self._accepted:
            with self._sending, contextlib.suppress(OSError), self._accepted.pop() as line:
                line.send(_LEAVING * in_good_order)
                line.shutdown(socket.SHUT_RDWR)
