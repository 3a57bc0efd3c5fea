"""`dev.kept`: the values, by name, that a worker keeps for its next client."""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import RemoteError
from ..tensors.storage import session_of
from ..tensors.targets import Target
from . import calls
from .mirror import place_of
from .modules import PROXIES, RemoteModule
from .originals import ModuleEdits, Outline
from .pickling import Packer


class _Held:
    """This side of what one worker keeps. Edits to it are sent before a read, and at the end."""

    def __init__(self, target: Target) -> None:
        self._target = target
        # Two proxies of one module would each have their own idea of its mode and its tensors.
        self._proxies: dict[str, RemoteModule] = {}
        self._modules: dict[str, tuple[nn.Module, ModuleEdits]] = {}
        self._values: dict[str, tuple[Any, Outline | None]] = {}
        # Each with its place as the worker knows it. Gradients are on this side, so a module and
        # its optimizer have to meet in the very same object.
        self._parameters: dict[int, tuple[weakref.ref[Tensor], Any]] = {}

    def call(self, function: str, *args: Any, packer: Packer | None = None) -> Any:
        packer = packer or self._packer()
        is_grad_enabled = torch.is_grad_enabled()
        # What is kept outlives the block that first reads it.
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            return calls.call(packer, function, args, {}, watch=False, result="mirror")

    def _packer(self) -> Packer:
        return Packer(PROXIES, self._target, lambda _: None)

    def _live_parameters(self) -> list[tuple[Tensor, Any]]:
        found = [(ref(), place) for ref, place in self._parameters.values()]
        session = self._target.session
        return [(p, place) for p, place in found if p is not None and session_of(p) is session]

    def _follow(self, parameter: Tensor) -> None:
        self._parameters[id(parameter)] = weakref.ref(parameter), place_of(parameter)

    def _read(self, function: str, name: str, companions: Any = ()) -> Any:
        live = [p for proxy in self._proxies.values() for p in proxy.parameters() if place_of(p)]
        known = {repr(place_of(p)[0]): p for p in (*live, *(p for p, _ in self._live_parameters()))}

        def known_as(made: Tensor) -> Tensor:
            self._follow(parameter := known.setdefault(repr(place_of(made)[0]), made))
            return parameter

        packer = self._packer()
        packer.known_as = known_as
        packer.companions += companions
        return self.call(function, name, packer=packer)

    def _originals(self) -> dict[int, str]:
        held = (*self._modules.items(), *self._values.items())
        return {
            id(value): name
            for name, (value, _) in held
            if not isinstance(value, (Tensor, dict, list, tuple, set))
        }

    def _write(self, function: str, name: str, value: Any) -> None:
        packer = self._packer()
        packer.kept_as = {key: n for key, n in self._originals().items() if n != name}
        self.call(function, name, value, packer=packer)
        for index, each in enumerate(packer.inputs):
            if type(each) is nn.Parameter and index not in packer.originals:
                self._follow(each)

    def _proxy(self, name: str) -> Any:
        if name not in self._proxies:
            value = self._read("kept_value", name, self._read("kept_parameters", name))
            if not isinstance(value, RemoteModule):
                return value
            self._proxies[name] = value
        return self._proxies[name]

    def get(self, name: str) -> Any:
        self._target.session.check()
        self._send_parameters()
        self._send_original(name)
        value = self._proxy(name)
        if isinstance(value, Tensor) and name not in self._values:
            self._values[name] = value, Outline(value)
        return value

    def set(self, name: str, value: Any) -> None:
        self._send_parameters()
        self._write("keep", name, value)
        self.forget(name)
        if isinstance(value, RemoteModule):
            self._proxies[name] = value
        elif id(value) in self._originals():
            return  # A second name for one object.
        elif not (outline := Outline(value, self._originals())).is_on_worker:
            if isinstance(value, nn.Module) and not any(True for _ in value.state_dict()):
                self._modules[name] = value, ModuleEdits(value)
        elif isinstance(value, nn.Module):
            self._modules[name] = value, ModuleEdits(value)
        else:
            self._values[name] = value, outline
        for other, (holder, earlier) in list(self._values.items()):
            if other != name and id(value) in self._originals():
                if earlier and id(value) in earlier.reached:  # It has a copy, and should share.
                    self._values[other] = holder, None

    def forget(self, name: str) -> None:
        for table in self._proxies, self._modules, self._values:
            table.pop(name, None)

    def _send_parameters(self) -> None:
        moved = [(p, place) for p, place in self._live_parameters() if place_of(p) != place]
        if moved:
            self.call("move_parameters", [(place[0], *place_of(p)) for p, place in moved])
        for parameter, _ in moved:
            self._follow(parameter)

    def _send_original(self, name: str) -> None:
        if name in self._modules and (edits := self._modules[name][1].pending()):
            self._modules[name][1].apply(edits, self._proxy(name))
        if name in self._values:
            value, before = self._values[name]
            now = Outline(value, self._originals())
            if not before or now.facts != before.facts:
                self._write("keep_again", name, value)
                self._values[name] = value, now

    def _send_all_of(self, name: str) -> None:
        self._send_parameters()
        self._send_original(name)
        proxy = self._proxies.get(name)
        if proxy is not None and proxy._mirror.has_unsent_edits():
            # After `cpu()`, the worker keeps the weights that it had.
            if all(map(place_of, (*proxy.parameters(), *proxy.buffers()))):
                self.call("identity", proxy)

    def leave(self) -> Exception | None:
        """Returns the first error."""
        errors: list[Exception] = []
        for name in {**self._modules, **self._values, **self._proxies}:
            for is_last_try in False, True:  # The first may only meet an earlier op's error.
                try:
                    self._send_all_of(name)
                    break
                except Exception as error:
                    if is_last_try:
                        errors[-1] = RemoteError(
                            f"dev.kept[{name!r}] lacks your latest changes to it: {error}"
                        )
                    else:
                        errors.append(error)
        return errors[0] if errors else None


class Kept(MutableMapping[str, Any]):
    def __init__(self, target: Target) -> None:
        self._session = target.session
        self._session.kept = self._session.kept or _Held(target)
        self._held: _Held = self._session.kept

    def __getitem__(self, name: str) -> Any:
        try:
            return self._held.get(name)
        except KeyError as error:
            raise KeyError(f"{name!r} is not kept. Kept: {', '.join(self) or 'nothing'}") from error

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"the names in dev.kept are strings, not {type(name).__name__}")
        self._held.set(name, value)

    def __delitem__(self, name: str) -> None:
        self._held.call("forget", name)
        self._held.forget(name)

    def __contains__(self, name: object) -> bool:
        return name in self._held.call("kept_names")

    def __iter__(self) -> Iterator[str]:
        yield from self._held.call("kept_names")

    def __len__(self) -> int:
        return len(self._held.call("kept_names"))

    def __repr__(self) -> str:
        return f"<kept on {self._session.name!r}: {', '.join(self) or 'nothing'}>"

    def __reduce__(self) -> Any:
        raise TypeError("dev.kept works only on the client. Keep a job's future, for its result")
