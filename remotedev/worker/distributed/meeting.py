"""The store through which a group's engines find each other. It opens no port."""

import datetime
import time
from typing import Any

import torch

from .mesh import Mesh

_Store: Any = getattr(torch.distributed, "Store", object)


class MeshStore(_Store):  # type: ignore[misc]
    """Each worker has a whole copy. The engines set each key once, so no order is needed."""

    def __init__(self, mesh: Mesh, timeout: datetime.timedelta) -> None:
        super().__init__()
        self._mesh, self._timeout = mesh, timeout

    def set(self, key: str, value: bytes) -> None:
        self._mesh.publish(key, bytes(value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._mesh.published[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._mesh.published for key in keys)

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        deadline = time.monotonic() + (timeout or self._timeout).total_seconds()
        while not self.check(keys):
            if self._mesh.lost or time.monotonic() > deadline:
                raise RuntimeError("a connection to another worker of the group was never made")
            time.sleep(0.002)

    def clone(self) -> "MeshStore":
        return self
