"""`RemoteModule`: an `nn.Module` that stands for one on a worker, and runs it in one call."""

import copy
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..connecting.devices import target_of
from ..internals import breaks_graphs
from ..protocol.internals import module_hooks, own_buffers, own_children, own_parameters
from ..session import reports
from ..tensors import targets
from ..tensors.storage import session_of
from ..transfer.modules import moving_module
from ..wire.messages import Unbind
from . import calls, jobs, objects
from .mirror import Mirror, own_tensors
from .pickling import Packer, Proxies

_LOCAL_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_compiled_call_impl", "forward"}


class RemoteModule(nn.Module):
    """A copy of `module` on `dev`. Its parameters are remote tensors, and its children are
    `RemoteModule`s too. Other methods and attributes are those of the module on the worker.
    """

    _mirror: Mirror
    _number: int

    def __new__(cls, module: nn.Module, dev: Any) -> "RemoteModule":
        if not isinstance(module, nn.Module):
            raise TypeError(f"RemoteModule wraps an nn.Module, not a {type(module).__name__}")
        packer = _packer_for(module, target_of(dev))
        send = partial(calls.call, packer, "identity", (module,), {}, result="proxy")
        made: RemoteModule = moving_module(module, send)
        return made

    def __init__(self, module: nn.Module, dev: Any) -> None:
        """`__new__` has made it from the worker's description."""

    def _call(self, function: str, /, *args: Any, **kwargs: Any) -> Any:
        target = self._mirror.target
        packer = Packer(PROXIES, target, lambda tensor: None if id(tensor) in on_host else target)
        packed = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, PackedSequence))
        on_host = {id(sequence.batch_sizes) for sequence in packed}
        packer.sends_gradients = function != "call"
        packer.caller = self if function == "call" else None
        return calls.call(packer, function, (self, *args), kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """The real module's class, so that `isinstance` picks out layers as it does locally."""
        assigned = self._mirror.classes.get(self._number)
        return assigned[0] if assigned else type(self).stands_for  # type: ignore[attr-defined]

    def _send_class(self, kind: type) -> None:
        self._mirror.classes[self._number] = kind, list(vars(kind))
        packer = Packer(PROXIES, self._mirror.target, lambda _: None)
        calls.call(packer, "set_class", (self, kind, list(vars(kind))), {}, watch=False)

    @breaks_graphs
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self._mirror.check_hooks(self)
        return self._call("call", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        for own in (own_parameters(self), own_buffers(self), own_children(self), own_tensors(self)):
            if name in own:
                return own[name]
        if name.startswith(("__", "_ipython_", "_repr_")) or torch.compiler.is_compiling():
            raise AttributeError(name)
        if name not in self._mirror.methods[self._facts["kind"]]:
            is_method, value = self._call("attribute", name)
            if not is_method:
                # The worker's word for its own device would mean a local one here.
                is_home = isinstance(value, torch.device) and value == self._mirror.target.device
                if is_home:
                    return self._device
                return self._mirror.copies.lend((self._number, name), value)
        return lambda *args, **kwargs: self._method(name, args, kwargs)

    def _method(self, name: str, args: Any, kwargs: Any) -> Any:
        self._mirror.check_hooks(self)
        return self._call("method", name, *args, **kwargs)

    @property
    def _facts(self) -> dict[str, Any]:
        return self._mirror.facts[self._number]

    @property
    def _device(self) -> torch.device:
        return next((p.device for p in self.parameters()), self._mirror.target.local)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":
            return self._send_class(value)
        is_own = name in own_parameters(self) or name in own_buffers(self)
        if name in _LOCAL_ATTRIBUTES or is_own or isinstance(value, (nn.Parameter, nn.Buffer)):
            own_tensors(self).pop(name, None)
            return super().__setattr__(name, value)
        if isinstance(value, Tensor) and (value.requires_grad or name in own_tensors(self)):
            own_tensors(self)[name] = value  # Each call takes it along, so gradients reach it.
            return None
        own_tensors(self).pop(name, None)
        self._mirror.copies.forget((self._number, name))
        packer = _packer_for(value, self._mirror.target)
        calls.call(packer, "setattr", (self, name, value), {}, watch=False)
        if not isinstance(value, objects.RemoteObject):
            self._mirror.copies.lend((self._number, name), value)  # The caller may edit it later.

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            return super().__delattr__(name)
        self._mirror.copies.forget((self._number, name))
        self._call("delattr", name)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        packer = _packer_for(module, self._mirror.target)
        calls.call(packer, "method", (self, "add_module", name, module), {}, watch=False)

    def _any(self, fact: str) -> bool:
        return any(node._facts[fact] for node in self.modules() if isinstance(node, RemoteModule))

    def train(self, mode: bool = True) -> "RemoteModule":
        if self._any("custom_train"):
            self._call("method", "train", mode)
            return self
        return super().train(mode)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if not self._facts["custom_state"]:
            return super().state_dict(*args, **kwargs)
        destination = kwargs.pop("destination", None)
        state = self._call("method", "state_dict", *args, **kwargs)
        if destination is None:
            return state
        destination.update(state)
        return destination

    def _load_from_state_dict(self, state: Any, prefix: str, *details: Any) -> None:
        if not self._facts["custom_state"]:
            return super()._load_from_state_dict(state, prefix, *details)
        # The real module loads its whole subtree. The children then find what they already hold.
        _, _, missing, unexpected, _ = details
        given = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
        own = {key.removeprefix(prefix): value for key, value in given.items()}
        packer = Packer(PROXIES, self._mirror.target, lambda _: None)
        lacking, extra = calls.call(packer, "load_state", (self, own), {}, watch=False)
        missing += [prefix + key for key in lacking]
        unexpected += [prefix + key for key in extra]
        for name, child in self.named_children():
            state.update(child.state_dict(prefix=f"{prefix}{name}."))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RemoteModule":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        # The worker's module still holds the old tensors, and with them their memory.
        session = self._mirror.target.session
        if self._number == 0 and not session.ended:
            tensors = (*self.parameters(), *self.buffers())
            if all(session_of(tensor) is session for tensor in tensors):
                self._call("identity")
            else:
                session.submit(Unbind(self._mirror.handle))
                self._mirror.distrust_worker()
        return self

    def __getitem__(self, key: Any) -> Any:
        children = own_children(self)
        if type(key) is int and self._is_sequence:
            return list(children.values())[key]
        return self._call("operator", "getitem", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        packer = _packer_for(value, self._mirror.target)
        calls.call(packer, "operator", (self, "setitem", key, value), {}, watch=False)

    def __delitem__(self, key: Any) -> None:
        self._call("operator", "delitem", key)

    def __len__(self) -> int:
        return len(own_children(self)) if self._is_sequence else int(self._call("len"))

    def __iter__(self) -> Iterator[Any]:
        yield from own_children(self).values() if self._is_sequence else self._call("iter")

    def __bool__(self) -> bool:
        return True

    @property
    def _is_sequence(self) -> bool:
        return str(self._facts["kind"]).endswith(("container.Sequential", "container.ModuleList"))

    def _get_name(self) -> str:
        return f"Remote{self._facts['kind'].rpartition('.')[2]}"

    def extra_repr(self) -> str:
        return str(self._facts["extra_repr"])

    def __deepcopy__(self, memo: Any) -> Any:
        target = self._mirror.target
        made = calls.run(PROXIES, target, copy.deepcopy, (self,), {}, result="proxy")
        pairs = list(zip(self.modules(), made.modules(), strict=False))
        memo.update({id(old): new for old, new in pairs})
        for old, new in pairs:  # The worker does not have these hooks.
            if any(module_hooks(old)):
                tables = {k: v for k, v in vars(old).items() if "hook" in k}
                vars(new).update(copy.deepcopy(tables, memo))
        return made

    def __reduce_ex__(self, _: Any) -> Any:
        raise TypeError("a RemoteModule cannot be pickled. Save its state_dict() instead.")


def _packer_for(value: Any, target: targets.Target) -> Packer:
    """Sends a module's parameters and buffers to the device, as copies that are then its own."""
    is_local = isinstance(value, nn.Module) and not isinstance(value, RemoteModule)
    own = (*value.parameters(), *value.buffers()) if is_local else ()
    packer = Packer(PROXIES, target, lambda tensor: target if tensor is value else None)
    packer.gives_away = set(map(id, own))
    return packer


class _ProxyType(type):
    """Makes `type(layer) == nn.Linear` true of a mirrored `Linear`."""

    stands_for: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.stands_for

    def __hash__(cls) -> int:
        return hash(cls.stands_for)


@lru_cache(maxsize=1024, typed=True)
def _proxy_type(name: str, real: type) -> Any:
    if real.__name__ != name:  # Only the worker has the class. An edit to it must spare its base.
        real = type(name, (real,), {})
    return _ProxyType(name, (RemoteModule,), {"stands_for": real, "__module__": __name__})


def _make_node(mirror: Mirror, number: int) -> RemoteModule:
    classes = mirror.facts[number]["classes"]
    known = (reports.known_class(*name) for name in classes)
    real: Any = next((kind for kind in known if kind and issubclass(kind, nn.Module)), nn.Module)
    node: RemoteModule = object.__new__(_proxy_type(classes[0][1].rpartition(".")[2], real))
    vars(node).update(vars(nn.Module()), _mirror=mirror, _number=number, _tensors={})
    return node


def _from_reply(reply: calls.CallReply, index: int, description: list[Any]) -> Any:
    mirror = Mirror(reply.target, _make_node)
    mirror.draws = reply.packer.draws
    root = mirror.refresh(reply, description)
    mirror.handle = reply.adopt(index, mirror)
    return root


def _attachment(node: RemoteModule, packer: Packer) -> tuple[Any, ...]:
    mirror = node._mirror
    packer.require(mirror.target.session, "a RemoteModule")
    if mirror not in packer.mirrors:
        mirror.copies.send_edits(lambda number, *call: mirror.node(number)._call(*call))
        for number, (kind, names) in list(mirror.classes.items()):
            if list(vars(kind)) != names:  # A parametrization adds a property to its new class.
                mirror.node(number)._send_class(kind)
        packer.draws |= mirror.draws
        packer.mirrors.append(mirror)
    return "module", packer.mirrors.index(mirror), node._number


PROXIES = Proxies(
    attachers={
        RemoteModule: _attachment,
        objects.RemoteObject: objects.attachment,
        jobs.Job: jobs.Job.attachment,
    },
    makers={
        "mirror": _from_reply,
        "object": objects.from_reply,
        "held": objects.held_tensor,
        "job": jobs.Job,
    },
)
