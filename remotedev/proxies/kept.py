"""`dev.kept`: the values, by name, that a worker keeps for its next client."""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

from ..session.session import Session
from ..tensors.targets import Target
from . import calls
from .modules import PROXIES, RemoteModule
from .pickling import Packer

# Two proxies of one module would each have their own idea of its mode and its tensors.
_modules: weakref.WeakKeyDictionary[Session, dict[str, RemoteModule]] = weakref.WeakKeyDictionary()


class Kept(MutableMapping[str, Any]):
    def __init__(self, target: Target) -> None:
        self._target = target
        self._modules = _modules.setdefault(target.session, {})

    def _call(self, function: str, *args: Any) -> Any:
        packer = Packer(PROXIES, self._target, lambda _: None)
        return calls.call(packer, function, args, {}, watch=False, result="mirror")

    def _note(self, name: str, value: Any) -> Any:
        self._modules.pop(name, None)
        if isinstance(value, RemoteModule):
            self._modules[name] = value
        return value

    def __getitem__(self, name: str) -> Any:
        if name in self._modules:
            self._target.session.check()
            return self._modules[name]
        try:
            return self._note(name, self._call("kept_value", name))
        except KeyError as error:
            raise KeyError(f"{name!r} is not kept. Kept: {', '.join(self) or 'nothing'}") from error

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"the names in dev.kept are strings, not {type(name).__name__}")
        self._call("keep", name, value)
        self._note(name, value)

    def __delitem__(self, name: str) -> None:
        self._call("forget", name)
        self._note(name, None)

    def __contains__(self, name: object) -> bool:
        return name in self._call("kept_names")

    def __iter__(self) -> Iterator[str]:
        yield from self._call("kept_names")

    def __len__(self) -> int:
        return len(self._call("kept_names"))

    def __repr__(self) -> str:
        return f"<kept on {self._target.session.name!r}: {', '.join(self) or 'nothing'}>"
