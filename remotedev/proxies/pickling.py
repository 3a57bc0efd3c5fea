"""Pickles a call. Tensors, proxies and code objects go beside the pickle, as attachments."""

import hashlib
import importlib
import io
import marshal
import operator
import platform
import sys
import threading
import types
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, cast

import cloudpickle
import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from ..errors import RemoteError
from ..native.choice import core
from ..protocol.generators import GLOBAL_STREAMS, stream_of
from ..protocol.internals import GRADIENT_HOOKS
from ..protocol.pickling import REDUCERS
from ..protocol.tensors import GradRole, disassemble, has_parts, is_wrapper, meta_of
from ..session import reports
from ..session.handles import live
from ..session.session import Session
from ..tensors import targets
from ..tensors.storage import address_of, session_of
from ..tensors.targets import TYPE, Target
from ..triton.sources import definition_of, is_jit
from ..wire.messages import AddSources, StoreObject
from . import as_source, own_code, unchanged
from .editable import Editables
from .scopes import Scopes, StandIn


class Proxies(NamedTuple):
    """The kinds of proxy. They make calls, and calls make them, so a call is told of them."""

    attachers: dict[type, Callable[[Any, "Packer"], tuple[Any, ...]]]  # Put one into a call.
    makers: dict[str, Callable[..., Any]]  # Make one from a reply, by its tag there.


_DATA = (type(None), int, float, str, tuple, list, dict, Tensor)
_OUR_PYTHON = list(platform.python_version_tuple()[:2])
_LRU_CACHE: Any = type(lru_cache(len))
_PICKLED_PER_WORKER = 64
_KEPT_PER_WORKER = 1024
_KEPT_BYTES_PER_WORKER = 64 << 20
# cloudpickle's list of modules to pickle by value is global, so ours are on it only briefly.
_by_value_lock = threading.RLock()


def attached(index: int, attributes: dict[str, Any] | None = None) -> Any:
    """Stands, in a pickle, for an attachment. The worker has its own function of this name."""
    raise NotImplementedError


def if_installed(module: str, name: str | None) -> Any:
    """Stands for remotedev itself, which the user's modules import and a worker need not have."""
    raise NotImplementedError


def triton_function(data: bytes) -> Any:
    """Stands for the worker's function that reads a definition."""
    raise NotImplementedError


class _Member(NamedTuple):
    """Pickles as the worker's own attribute of a module."""

    module: str
    name: str

    def __reduce__(self) -> Any:
        return getattr, (sys.modules[self.module], self.name)


class _Kept:
    """Bytes that the worker keeps for as long as this object lives."""

    def __init__(self, session: Session, data: bytes) -> None:
        self.handle, self.size = session.new_handle(self), len(data)
        session.submit(StoreObject(self.handle, data))


class _Pickled(NamedTuple):
    """A packer just after it had packed a function."""

    parts: list[Any]  # Alive, so that their ids are not reused.
    memo: dict[int, Any]
    scopes: Scopes
    draws: bool
    attachments: list[Any]
    inputs: list[Any]
    kept: list[Any]


class _Sent:
    def __init__(self) -> None:
        self.kept: OrderedDict[Hashable, _Kept] = OrderedDict()
        self.size = 0
        self.pickled: dict[Any, _Pickled] = {}
        self.editables = Editables()


_sent: weakref.WeakKeyDictionary[Session, _Sent] = weakref.WeakKeyDictionary()


def location_of(tensor: Tensor) -> tuple[Any, list[Any]]:
    if not has_parts(tensor):
        return None, [(address_of(tensor), meta_of(tensor))]
    form, parts = disassemble(tensor)
    return tuple(form), [(address_of(part), meta_of(part)) for part in parts]


def role_of(tensor: Tensor) -> int:
    if not tensor.requires_grad:
        return GradRole.NONE.value
    return (GradRole.LEAF if tensor.is_leaf else GradRole.INTERIOR).value


def _whole(value: Any) -> Any:
    """Reduces the objects whose own pickling refuses, or leaves out something that counts."""
    if isinstance(value, torch.optim.Optimizer):
        make, arguments, state, *rest = cast(Any, value.__reduce_ex__(5))
        if isinstance(state, dict):  # It lacks the hooks, and a subclass's own attributes.
            data = {name: each for name, each in vars(value).items() if isinstance(each, _DATA)}
            return make, arguments, data | state, *rest
    elif isinstance(value, torch.nn.Module) and is_parametrized(value):
        return object.__new__, (type(value),), vars(value)
    elif type(value) is cached_property:  # It holds a lock before Python 3.12.
        return cached_property, (value.func,), {"attrname": value.attrname}
    return NotImplemented


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    memo: Any

    def __init__(
        self, proxies: Proxies, target: Target, place: Callable[[Tensor], Target | None]
    ) -> None:
        """`place` says where a tensor from elsewhere goes. None means the worker's CPU."""
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, 5)
        self.proxies = proxies
        self.target = target
        self.attachments: list[tuple[Any, ...]] = []
        self.inputs: list[Any] = []  # What each attachment is on this side.
        self.originals: dict[int, Tensor] = {}  # For the inputs that are copies made for this call.
        self.always_returned: set[int] = set()  # Those to copy back, changed or not.
        self.mirrors: list[Any] = []
        self.companions: list[Any] = []  # To keep in step, although the call does not name them.
        self.keep_alive: list[Any] = []
        self.sends_gradients = True
        self.gives_away: set[int] = set()  # Tensors whose copies outlive the call, by id.
        self.packed: list[Any] = []
        self.draws = False  # Whether code in the call names `random` or `numpy.random`.
        # Calls from several threads would all start at one place, and draw the same numbers.
        self.follows_streams = threading.current_thread() is threading.main_thread()
        self.caller: Any = None  # The module whose hooks are running around this call.
        self.known_as: Callable[[Tensor], Tensor] = lambda made: made  # For a reply's parameters.
        self.kept_as: dict[int, str] = {}  # The names of objects that the worker keeps, by id.
        self._scopes = Scopes()
        self._place = place
        self._registered: list[types.ModuleType] = []
        self._package = ""
        self._sent = _sent.get(target.session) or _sent.setdefault(target.session, _Sent())

    def pack(self, value: Any, what: str) -> bytes:
        self.packed.append(value)
        with _by_value_lock:
            try:
                self.dump(value)
            except (TypeError, AttributeError, cloudpickle.pickle.PicklingError) as error:
                raise TypeError(
                    f"cannot send {what} to worker {self.target.session.name!r}: {error}. Make it "
                    "on the worker with dev.create(), or pass only data that can be pickled."
                ) from error
            finally:
                while self._registered:
                    cloudpickle.unregister_pickle_by_value(self._registered.pop())
        data = self._buffer.getvalue()
        self._buffer.seek(0)
        self._buffer.truncate()
        return data

    def function(self, function: Any) -> int:
        """The handle of its pickle. It must be the first thing that this packs."""
        if self._sent.editables.notice_reloads():  # Code is sent with the sources that it imports.
            with _by_value_lock:
                self._sent.pickled.clear()
                self._sent.kept.clear()
                self._sent.size = 0
        parts, pickled = unchanged.parts_of(function), self._sent.pickled
        key = parts and (len(sys.modules), *map(id, parts))
        if earlier := pickled.get(key):
            # The arguments' pickle goes on from this one, so they share what they both hold.
            self.memo, self._scopes = earlier.memo, Scopes(earlier.scopes)
            self.draws = earlier.draws
            self.packed.append(function)
            self.attachments += earlier.attachments
            self.inputs += earlier.inputs
            self.keep_alive += earlier.kept
            return int(earlier.kept[-1].handle)
        name = f"the function {getattr(function, '__name__', function)!r:.80}"
        data = self.pack(function, name)
        handle = self.once(
            data if len(data) < 4096 else hashlib.sha256(data).digest(), lambda: data
        )
        if parts and len(data) < 1 << 16:
            if len(pickled) >= _PICKLED_PER_WORKER:
                pickled.clear()
            lists = self.attachments[:], self.inputs[:], self.keep_alive[:]
            pickled[key] = _Pickled(
                parts, self.memo.copy(), Scopes(self._scopes), self.draws, *lists
            )
        return handle

    def once(self, key: Hashable, make: Callable[[], bytes]) -> int:
        """The handle of some bytes, which are sent only if the worker does not have them."""
        sent = self._sent
        with _by_value_lock:
            if key not in sent.kept:
                sent.kept[key] = _Kept(self.target.session, make())
                sent.size += sent.kept[key].size
            sent.kept.move_to_end(key)
            self.keep_alive.append(sent.kept[key])
            while len(sent.kept) > _KEPT_PER_WORKER or sent.size > _KEPT_BYTES_PER_WORKER:
                sent.size -= sent.kept.popitem(last=False)[1].size
        return int(self.keep_alive[-1].handle)

    def on_worker(self, tensor: Tensor, target: Target | None = None) -> Tensor:
        session = self.target.session
        if (holder := session_of(tensor)) is session:
            return tensor
        if holder:
            holder.check()
        target = target or self._place(tensor) or targets.target_for(session, torch.device("cpu"))
        return tensor.to(target.local)

    def gradient_of(self, tensor: Tensor, copy: Tensor) -> Any:
        if not (self.sends_gradients and tensor.is_leaf) or tensor.grad is None:
            return None
        self.keep_alive.append(tensor.grad.detach().to(copy.device))
        return location_of(self.keep_alive[-1])

    def _attach(self, value: Any, attachment: tuple[Any, ...], *more: Any) -> Any:
        self.attachments.append(attachment)
        self.inputs.append(value)
        return attached, (len(self.inputs) - 1, *more)

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.kept_as:
            return self._attach(value, ("kept", self.kept_as[id(value)]))
        for kind in type(value).__mro__[:2]:
            if attacher := self.proxies.attachers.get(kind):
                return self._attach(value, attacher(value, self))
        if isinstance(value, Tensor):
            if not (
                is_wrapper(value)
                or value.is_meta
                or value.is_quantized
                or torch.nn.parameter.is_lazy(value)
            ):
                return self._tensor(value)
        elif isinstance(value, types.CodeType):
            return self._code(value)
        elif isinstance(value, (types.FunctionType, type, types.ModuleType)):
            return self._definition(value)
        elif isinstance(value, torch.device) and value.type == TYPE.name:
            target = targets.resolve(value.index)
            self.require(target.session, f"the device {target}")
            return self._attach(value, ("device", str(target.device)))
        elif isinstance(value, torch.Generator) and (handle := core().generator_handle(value)):
            self.require(live[handle].owner.session, "a generator")
            return self._attach(value, ("generator", handle))
        elif type(value) is _LRU_CACHE and self._is_own(value.__module__):
            # If the function names its wrapper, pickle meets that twice, and keeps one.
            wrap = StandIn(None, partial(lru_cache, **value.cache_parameters()), ())
            return operator.methodcaller("__call__", value.__wrapped__), (wrap,)
        elif is_jit(value):
            return triton_function, (definition_of(value).data,)
        elif reduce := REDUCERS.get(type(value)):
            return reduce(value)
        elif stream := stream_of(value):
            self.draws = True
            return getattr, (_Member(stream, "shuffle"), "__self__")
        elif callable(value) and getattr(value, "__module__", None) in GLOBAL_STREAMS:
            self.draws = True
        return _whole(value)

    def require(self, session: Session, what: str) -> None:
        if session is not self.target.session:
            session.check()
            raise RemoteError(
                f"{what} belongs to worker {session.name!r}, so it cannot go into a call on "
                f"{self.target.session.name!r}. Only tensors move between workers."
            )

    def _tensor(self, tensor: Tensor) -> Any:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if id(tensor) in self.gives_away and tensor.device != self.target.local:
            copy = tensor.detach().to(self.target.local)
            copy = torch.nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy
            vars(copy).update(vars(tensor))
            copy.grad = None if tensor.grad is None else tensor.grad.to(copy.device)
            for name in GRADIENT_HOOKS:  # The same tables, so that their handles still work.
                if tensor.is_leaf and (hooks := getattr(tensor, name)):
                    setattr(copy, name, hooks)
            tensor = copy
        elif (copy := self.on_worker(tensor)) is not tensor:
            self.originals[len(self.inputs)] = tensor
        details = location_of(copy), role_of(tensor), is_parameter, self.gradient_of(tensor, copy)
        return self._attach(copy, ("tensor", *details, copy is not tensor), vars(tensor) or None)

    def _code(self, code: types.CodeType) -> Any:
        session = self.target.session
        self.draws |= any(name in code.co_names for name in GLOBAL_STREAMS)

        def first_time() -> bytes:
            worker_has = partial(self._sent.editables.worker_has, self.target)
            if sources := own_code.sources_imported_by(code, self._package, worker_has):
                session.submit(AddSources(sources))
            return self._source(code) if self._sends_source else marshal.dumps(code)

        return self._attach(code, ("code", self.once((code, code.co_filename), first_time)))

    @property
    def _sends_source(self) -> bool:
        """Bytecode suits only the minor version of Python that made it."""
        return self.target.session.facts.python.split(".")[:2] != _OUR_PYTHON

    def _source(self, code: types.CodeType) -> bytes:
        session = self.target.session
        if not (found := as_source.source_of(code)):
            raise RemoteError(
                f"{code.co_name!r} has to go to worker {session.name!r} as source, since that has "
                f"Python {session.facts.python}, but {code.co_filename} has no source for it, or "
                "was edited after it ran. Define it in a file or a notebook's cell and run that "
                "again, or use `remotedev setup` to get this version of Python there."
            )
        text, place = found
        return marshal.dumps((zlib.compress(text.encode()), code.co_freevars, tuple(place)))

    def _definition(self, value: Any) -> Any:
        is_module = isinstance(value, types.ModuleType)
        name = value.__name__ if is_module else getattr(value, "__module__", None)
        self.draws |= name in GLOBAL_STREAMS
        if name in (__name__, as_source.__name__):
            return NotImplemented
        if isinstance(name, str) and name.partition(".")[0] == "remotedev":
            return if_installed, (name, None if is_module else value.__qualname__)
        if (
            is_module
            and type(value) is not types.ModuleType
            and sys.modules.get(str(name)) is value
        ):
            return importlib.import_module, (name,)  # Such as torch.backends.cudnn.
        if value is torch.Generator:
            return getattr, (torch, "Generator")
        module = sys.modules.get(name or "")
        if module and self._goes_by_value(module):
            if is_module:
                return self._scopes.module(value)
            self._package = module.__package__ or ""
            if name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._registered.append(module)
        reduced = NotImplemented if is_module else super().reducer_override(value)
        if isinstance(value, types.FunctionType) and reduced is not NotImplemented:
            return self._scopes.function(value, reduced)
        if isinstance(value, type) and reduced is not NotImplemented:
            reports.classes_sent[str(name), value.__qualname__] = value
            if len(reduced) > 2:  # cloudpickle drops it, and replies name classes by it.
                reduced[2][0]["__qualname__"] = value.__qualname__
                if self._sends_source:
                    as_source.replace_written(value, reduced[2][0])
        return reduced

    def _is_own(self, name: str) -> bool:
        module = sys.modules.get(name)
        return name == "__main__" or bool(module and self._goes_by_value(module))

    def _goes_by_value(self, module: types.ModuleType) -> bool:
        if not own_code.is_own(module):
            return False
        return not self._sent.editables.worker_has(self.target, module.__name__)
