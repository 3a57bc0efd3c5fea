"""`RemoteObject`: a proxy for an object that lives on a worker until the proxy dies."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from ..tensors.targets import Target
from . import calls
from .pickling import Packer, Proxies

_FORWARDED_OPERATORS = """
    getitem setitem delitem contains lt le gt ge add sub mul truediv floordiv mod pow matmul
    and or xor neg pos invert abs index
""".split()


class _Wrapped:
    """What the proxy wraps. Each of its operations is one call on the worker."""

    __slots__ = (
        "__weakref__",
        "_far_companions",
        "_far_draws",
        "_far_handle",
        "_far_held",
        "_far_kind",
        "_far_methods",
        "_far_on_read",
        "_far_proxies",
        "_far_proxy",
        "_far_target",
    )
    _far_target: Target
    _far_proxies: Proxies
    _far_handle: int
    _far_draws: bool
    _far_on_read: Callable[[str, Any], Any] | None
    _far_held: list[torch.Tensor]  # Its tensors that are part of the client's autograd graph.
    _far_kind: str
    _far_proxy: Callable[[], Any]
    _far_methods: set[str]
    _far_companions: list[Any]

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_ipython_", "_repr_")) and name not in self._far_methods:
            raise AttributeError(name)  # Tools probe for these, and should not reach the worker.
        if name not in self._far_methods:
            is_method, value = _call(self, "attribute", name)
            if not is_method:
                return self._far_on_read(name, value) if self._far_on_read else value
            self._far_methods.add(name)
        return lambda *args, **kwargs: _call(self, "method", name, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _Wrapped.__slots__:
            return object.__setattr__(self, name, value)
        _call(self, "setattr", name, value)
        self._far_methods.discard(name)

    def __delattr__(self, name: str) -> None:
        _call(self, "delattr", name)

    def __str__(self) -> str:
        return str(_call(self, "str"))

    def __bool__(self) -> bool:
        return bool(_call(self, "bool"))

    def __len__(self) -> int:
        return int(_call(self, "len"))

    def __dir__(self) -> list[str]:
        return list(_call(self, "dir"))

    def __enter__(self) -> Any:
        return _call(self, "method", "__enter__")

    def __exit__(self, kind: Any, error: Any, _: Any) -> Any:
        return _call(self, "method", "__exit__", kind, error, None)


def _forward_operator(name: str) -> Callable[..., Any]:
    name += "_" * (name in ("and", "or"))
    return lambda far, *args: _call(far, "operator", name, *args)


for _name in _FORWARDED_OPERATORS:
    setattr(_Wrapped, f"__{_name}__", _forward_operator(_name))


def _proxy_of(far: _Wrapped) -> "RemoteObject":
    """The user's own proxy if it is still there, so that a method returning self returns that."""
    proxy = far._far_proxy()
    return RemoteObject(far) if proxy is None else proxy


def _call(far: _Wrapped, function: str, /, *args: Any, **kwargs: Any) -> Any:
    packer = Packer(far._far_proxies, far._far_target, lambda _: None)
    return calls.call(packer, function, (_proxy_of(far), *args), kwargs)


class RemoteObject(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Made by `dev.create`, and by `dev.run` for a result that is neither data nor a tensor.

    Its methods, attributes and items act on the worker. It can be an argument of `dev.run`.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return RemoteObject

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self.__wrapped__, "call", *args, **kwargs)

    def __iter__(self) -> Any:
        return _call(self.__wrapped__, "iter")

    def __next__(self) -> Any:
        return _call(self.__wrapped__, "next")

    def __eq__(self, other: object) -> Any:
        return self is other or _call(self.__wrapped__, "operator", "eq", other)

    def __ne__(self, other: object) -> Any:
        return self is not other and _call(self.__wrapped__, "operator", "ne", other)

    def __hash__(self) -> int:
        return id(self.__wrapped__)

    def __repr__(self) -> str:
        far: _Wrapped = self.__wrapped__
        return f"<RemoteObject {far._far_kind} on {far._far_target.session.name!r}>"

    def __copy__(self) -> Any:
        return _copied(self, copy.copy)

    def __deepcopy__(self, _: Any) -> Any:
        return _copied(self, copy.deepcopy)

    def __reduce_ex__(self, _: Any) -> Any:
        raise TypeError(
            f"{self!r} cannot be pickled: it lives on its worker. Fetch the data that you need "
            "from it, as with state_dict(), and save that."
        )


def _copied(proxy: RemoteObject, how: Callable[[Any], Any]) -> Any:
    far: _Wrapped = proxy.__wrapped__
    return calls.run(far._far_proxies, far._far_target, how, (proxy,), {}, result="proxy")


def _in_place(name: str) -> Callable[..., Any]:
    return lambda proxy, other: _call(proxy.__wrapped__, "operator", name, other)


for _name in "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor".split():
    setattr(RemoteObject, f"__{_name}__", _in_place(_name))


def from_reply(
    reply: calls.CallReply, index: int, kind: list[str], methods: list[str], held: list[int]
) -> Any:
    far, packer = _Wrapped(), reply.packer
    far._far_target, far._far_kind, far._far_methods = reply.target, kind[1], set(methods)
    far._far_proxies, far._far_draws = packer.proxies, packer.draws and packer.follows_streams
    far._far_on_read = None
    far._far_handle = reply.adopt(index, far)
    far._far_held = list(map(reply.tensor, held))
    # An optimizer made from a module must see the gradients that backward leaves on this side.
    given = packer.inputs[: len(packer.attachments)] if packer.sends_gradients else []
    far._far_companions = [
        item
        for index, item in enumerate(given)
        if isinstance(item, (torch.nn.Module, torch.nn.Parameter)) and index not in packer.originals
    ]
    proxy = RemoteObject(far)
    far._far_proxy = weakref.ref(proxy)
    return proxy


def on_read(proxy: RemoteObject, action: Callable[[str, Any], Any]) -> None:
    """Pass the name and value of each attribute that is read through `action`."""
    proxy.__wrapped__._far_on_read = action


def attachment(proxy: RemoteObject, packer: Packer) -> tuple[Any, ...]:
    far: _Wrapped = proxy.__wrapped__
    packer.require(far._far_target.session, f"a remote {far._far_kind}")
    packer.companions += far._far_companions
    packer.draws |= far._far_draws
    return "object", far._far_handle


def held_tensor(reply: calls.CallReply, index: int, number: int) -> Any:
    return reply.inputs[index].__wrapped__._far_held[number]
