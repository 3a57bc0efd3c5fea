"""Does to the client's objects what a call did to the worker's copies of them.

A reply can only put data into objects that the call was given. It names no code.
"""

import enum
import functools
import gc
import io
import itertools
import pickle
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..errors import RemoteError
from ..protocol import generators
from ..protocol.values import Decoder
from ..tensors import targets
from ..tensors.storage import session_of
from ..wire.calls import Changes
from . import aliases
from .pickling import Packer
from .scopes import StandIn

_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_MAKERS: dict[str, Callable[[Any], Any]] = {
    "list": lambda _: [],
    "dict": lambda _: {},
    "set": lambda _: set(),
    "OrderedDict": lambda _: OrderedDict(),
    "Counter": lambda _: Counter(),
    "deque": lambda maxlen: deque(maxlen=maxlen),
    "defaultdict": defaultdict,
}


class Edits:
    """Decodes a reply's changes, and later applies them."""

    def __init__(self, packer: Packer, decoder: Decoder, changes: Changes) -> None:
        self._packer = packer
        self._lost = list(map(str, changes["lost"]))
        self._sent = {
            number: value.real if isinstance(value, StandIn) else value
            for number, value in packer.memo.copy().values()
        }
        made: list[Any] = []
        decoder.tags |= {"sent": self._data, "made": made.__getitem__, "member": self._member}
        for kind, detail in changes["made"]:
            is_sent = type(detail) is list and detail[0] == "factory sent"
            made.append(_MAKERS[kind](self._sent[detail[1]] if is_sent else decoder.decode(detail)))
        self._made = set(map(id, made))
        self._edits: list[tuple[Any, str, list[Any]]] = []
        decode = decoder.decode
        for (table, number), kind, *details in changes["edits"]:
            match kind, details:
                case "attributes" | "mapping", [assigned, deleted]:
                    pairs = [(decode(key), decode(value)) for key, value in assigned]
                    details = [pairs, deleted and [*map(decode, deleted)]]
                    if kind == "attributes":
                        _check_names([name for name, _ in pairs] + details[1])
                case "sequence", [int(dropped), added]:
                    details = [dropped, [*map(decode, added)]]
                case "generator" | "iterator" | "file" | "array", [state]:
                    details = [decode(state)]
                case _:
                    raise ValueError(f"{kind!r} is not a kind of change")
            self._edits.append(((made if table == "made" else self._sent)[number], kind, details))

    def _data(self, number: int) -> Any:
        if isinstance(self._sent[number], _CODE):
            raise TypeError("a change may not refer to code")
        return self._sent[number]

    def _member(self, number: int, name: str) -> Any:
        if not isinstance(kind := self._sent[number], enum.EnumMeta):
            raise TypeError("only an enumeration has members")
        return kind.__members__[name]

    def apply(self) -> None:
        if lost := self._lost or self._temporary():
            raise RemoteError(
                f"the call ran, but what it changed cannot be brought back. It changed {lost[0]}. "
                "Make that object on the worker with dev.create() and pass it, or have the "
                "function change only a copy of it."
            )
        # New containers are filled first, since other edits may read them.
        for target, kind, details in sorted(self._edits, key=lambda e: id(e[0]) not in self._made):
            getattr(self, f"_{kind}")(target, *details)

    def _temporary(self) -> list[str]:
        """Names a changed container that `__getstate__` made up, and that nothing here holds."""
        wanted = {id(t): t for t, _, _ in self._edits if type(t) in (list, dict, set)}
        wanted = {key: value for key, value in wanted.items() if key not in self._made}
        unseen = set(map(id, self._sent.values()))
        stack = list(self._packer.packed)
        while stack and wanted:
            value = stack.pop()
            wanted.pop(id(value), None)
            for held in gc.get_referents(value):
                # An object's own table of attributes need not be in the pickle.
                is_table = type(held) in (dict, tuple) and id(held) not in unseen
                for each in gc.get_referents(held) if is_table else (held,):
                    if id(each) in unseen:
                        unseen.remove(id(each))
                        stack.append(each)
        return [f"a {type(t).__name__} that was made only to be pickled" for t in wanted.values()]

    @functools.cached_property
    def _is_all_local(self) -> bool:
        """Whether the call was given nothing that is on the worker."""
        packer = self._packer
        kinds = (each[0] for i, each in enumerate(packer.attachments) if i not in packer.originals)
        return all(kind == "code" for kind in kinds)

    def _placed(self, value: Any, old: Any = None) -> Any:
        """A new tensor is on the client's CPU if it would have been so in a local call."""
        if type(value) is tuple:
            return tuple(map(self._placed, value))
        if not isinstance(value, Tensor) or not session_of(value):
            return value
        if any(value is each for each in self._packer.inputs):
            return value
        device = targets.resolve(value.device.index).device
        is_on_host = device.type == "cpu" and (
            device != self._packer.target.device or self._is_all_local
        )
        if not (is_on_host or (isinstance(old, Tensor) and old.is_cpu)):
            return value
        if value.is_leaf and value.requires_grad:
            return type(value)(value.detach().cpu()).requires_grad_()
        return value.cpu()

    def _attributes(self, target: Any, assigned: list[Any], deleted: list[str]) -> None:
        if type(target) is dict:  # A function's globals.
            return self._mapping(target, assigned, deleted)
        # Not setattr: the class's own hooks have already run on the worker.
        base: Any = type if isinstance(target, type) else object
        for name in deleted:
            if _is_slot(target, name):
                base.__delattr__(target, name)
            else:
                vars(target).pop(name, None)
        for name, value in assigned:
            if _is_slot(target, name):
                base.__setattr__(target, name, self._placed(value))
            else:
                vars(target)[name] = self._placed(value, vars(target).get(name))

    def _mapping(self, target: Any, assigned: list[Any], deleted: list[Any] | None) -> None:
        base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
        assigned = [(key, self._placed(value, dict.get(target, key))) for key, value in assigned]
        for key in [*base.keys(target)] if deleted is None else deleted:
            if dict.__contains__(target, key):
                base.__delitem__(target, key)
        for key, value in assigned:
            base.__setitem__(target, key, value)

    def _sequence(self, target: Any, dropped: int, added: list[Any]) -> None:
        base: Any = next(kind for kind in (list, deque, set) if isinstance(target, kind))
        added = list(map(self._placed, added))
        for _ in range(min(dropped, base.__len__(target))):
            base.pop(target)
        (base.update if base is set else base.extend)(target, added)

    def _generator(self, target: Any, state: Any) -> None:
        if generators.state_of(target) is not None:
            generators.set_state(target, state)

    def _iterator(self, target: Any, taken: int) -> None:
        next(itertools.islice(target, taken, taken), None)

    def _file(self, target: Any, state: tuple[Any, int]) -> None:
        text, position = state
        if type(target) in (io.BytesIO, io.StringIO):
            if text is not None:
                target.truncate(target.seek(0))
                target.write(text)
            target.seek(position)

    def _array(self, target: Any, value: Any) -> None:
        if isinstance(target, pickle.PickleBuffer):  # Its array has an edit of its own.
            return
        if isinstance(target, bytearray):
            target[:] = value
        elif aliases.shares_memory(target, self._sent.values()):
            raise RemoteError(
                "the call changed a NumPy array that shares memory with another array or tensor "
                "of the call, but the worker had separate copies. Pass only one of them."
            )
        elif (target.shape, target.dtype) == (value.shape, value.dtype):
            target[...] = value
        else:
            raise RemoteError(
                "the call changed the shape or dtype of a NumPy array in place, which cannot be "
                "brought back. Return a new array instead."
            )


def _is_slot(target: Any, name: str) -> bool:
    member = getattr(type(target), name, None)
    return isinstance(target, (type, types.CellType)) or type(member) is types.MemberDescriptorType


def _check_names(names: list[Any]) -> None:
    if any(type(name) is not str or name[:2] == name[-2:] == "__" for name in names):
        raise ValueError("a change may not touch a special attribute")
