"""Decides whether a worker may use its own copy of a package that is installed as editable."""

import pickle
import sys
import time
from typing import Any

from ..errors import RemoteError
from ..protocol import packages
from ..tensors.targets import Target
from ..wire.calls import CallAhead
from . import own_code

_STARTED = time.time()


def _spec_of(module: str) -> Any:
    return getattr(sys.modules.get(module), "__spec__", None)


class Editables:
    """What is known of one worker's copies."""

    def __init__(self) -> None:
        self._theirs: dict[str, str | None] = {}
        self._matches: dict[str, bool] = {}
        self._specs: dict[str, Any] = {}

    def notice_reloads(self) -> bool:
        """Whether a module that was asked about has been loaded again since."""
        if all(_spec_of(name) is spec for name, spec in list(self._specs.items())):
            return False
        self._specs, self._matches = {name: _spec_of(name) for name in list(self._specs)}, {}
        return True

    def worker_has(self, target: Target, module: str) -> bool:
        """If not, the client's code has to be sent."""
        self._specs.setdefault(module, _spec_of(module))
        package = module.partition(".")[0]
        if not own_code.is_editable_install(package):
            return False
        if package not in self._matches:
            self._matches[package] = self._compare(target, package)
        return self._matches[package]

    def _compare(self, target: Target, package: str) -> bool:
        if package not in self._theirs:  # Only once: the worker keeps what it then imports.
            arguments = pickle.dumps(((package,), {}))
            request = CallAhead(str(target.device), "package_digest", arguments)
            ticket = target.session.wait(target.session.request(request))
            self._theirs[package] = ticket.value["value"]
        if self._theirs[package] is None:
            return False
        files = packages.files_of(package).values()
        is_same = self._theirs[package] == packages.digest_of(package)
        if all(path.suffix == ".py" for path in files):
            # After an edit, the files may no longer be what this process has imported.
            return is_same and all(path.stat().st_mtime < _STARTED for path in files)
        if not is_same:
            raise RemoteError(
                f"worker {target.session.name!r} has another version of {package!r}, which has "
                "compiled parts and so cannot be sent. Update the worker's copy to match yours, "
                "and connect again."
            )
        return True
