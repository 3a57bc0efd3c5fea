"""Makes each optimizer step a transaction, so that a late error costs what a local one would.

The worker skips a step that follows a failure. These undo its traces on the client: counts, new
state, rebound weights, and the schedulers and gradient scalers that moved on with it.
"""

import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Set
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import internals
from ..session.journal import Undo
from ..session.session import Session
from ..tensors import targets
from ..tensors.storage import handles_of, session_of
from . import transfers

_LITTLE_MEMORY = 1 << 20
_SCALARS = frozenset({bool, int, float, type(None)})
_schedulers: weakref.WeakSet[Any] = weakref.WeakSet()


class _Contents:
    """What some dicts and lists hold, at any depth, and the values of CPU scalars in them."""

    def __init__(self, root: Any) -> None:
        self.saved: list[tuple[Any, Any]] = []
        self._save(root)

    def _save(self, container: Any) -> None:
        copy = dict(container) if isinstance(container, dict) else list(container)
        self.saved.append((container, copy))
        for key, item in copy.items() if isinstance(copy, dict) else enumerate(copy):
            if type(item) in _SCALARS:
                continue
            if type(item) is Tensor:
                if item.is_cpu and item.numel() == 1:
                    self.saved.append((item, item.item()))
            elif isinstance(item, (dict, list)) and key != "params":
                if all(item is not seen for seen, _ in self.saved):
                    self._save(item)

    def restore(self, *_: object) -> None:
        for holder, contents in self.saved:
            if isinstance(holder, Tensor):
                holder.data.fill_(contents)
            else:
                holder.clear()
                (holder.update if isinstance(holder, dict) else holder.extend)(contents)


class _Before:
    """An optimizer, and its parameters on one worker, before a step.

    Every step pays for this, so it makes a few passes over all values and no object for each.
    """

    def __init__(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self._optimizer, self._state = weakref.ref(optimizer), optimizer.state
        self._groups = _Contents(optimizer.param_groups)
        self._parameters = parameters
        self._states = list(map(self._state.get, parameters))
        self._copies = [state and dict(state) for state in self._states]
        self._values = values = _values_of(self._copies)
        here = [x for x in values if type(x) is not Tensor or x.is_cpu]
        self._counts = {id(x): x.item() for x in here if type(x) is Tensor and x.numel() == 1}
        self._nested = {id(x): _Contents(x) for x in here if isinstance(x, (dict, list))}
        self._data = dict(enumerate([parameter.data for parameter in parameters]))

    def keep_what_changed(self) -> int:
        """Returns how many bytes only this now keeps alive."""
        now = self._parameters
        self._data = {i: old for i, old in self._data.items() if not _is_same(old, now[i])}
        kept = set(map(id, _values_of(self._states)))
        replaced = [*self._data.values(), *[x for x in self._values if id(x) not in kept]]
        return sum([x.numel() * x.itemsize for x in replaced if isinstance(x, Tensor)])

    def undo(self, failed: Set[int], skipped: bool) -> None:
        """After a step that failed on the way, only what has no value goes back."""
        optimizer = self._optimizer()
        is_current = optimizer is not None and optimizer.state is self._state  # Not loaded since.
        if skipped and is_current:
            self._groups.restore()
        for index, parameter in enumerate(self._parameters):
            held = parameter, *self._state.get(parameter, {}).values()
            if not (skipped or any(_has_failed(x, failed) for x in held)):
                continue
            if index in self._data and (skipped or _has_failed(parameter, failed)):
                parameter.data = self._data[index]
            if self._copies[index]:
                self._restore(self._states[index], self._copies[index])
            else:
                self._state.pop(parameter, None)

    def _restore(self, state: Any, copy: Any) -> None:
        state.clear()
        state.update(copy)
        for value in copy.values():
            if id(value) in self._counts:
                value.data.fill_(self._counts[id(value)])
            elif id(value) in self._nested:
                self._nested[id(value)].restore()


def _values_of(states: list[Any]) -> list[Any]:
    return [value for state in states if state for value in state.values()]


def _is_same(one: Tensor, other: Tensor) -> bool:
    if one.layout is torch.strided:
        return one.data_ptr() == other.data_ptr()
    return handles_of(one) == handles_of(other)


def _has_failed(value: Any, failed: Set[int]) -> bool:
    return isinstance(value, Tensor) and not failed.isdisjoint(handles_of(value))


def _by_worker(optimizer: Optimizer) -> dict[Session, list[Tensor]]:
    found: dict[Session, list[Tensor]] = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if session := session_of(parameter):
                found.setdefault(session, []).append(parameter)
    return found


def _transact(
    optimizer: Optimizer,
    workers: list[tuple[Session, list[Tensor]]],
    action: Callable[[], Any],
    is_closure: bool = False,
) -> Any:
    if not workers:
        return action()
    (session, parameters), *others = workers
    before = _Before(optimizer, parameters)
    # When a closure fails, a local step goes no further, so all that follows it is undone.
    undos: dict[Any, Undo] = {
        optimizer: lambda failed, skipped: before.undo(failed, skipped or is_closure)
    }
    for scheduler in _schedulers or ():
        if vars(scheduler).get("optimizer") is optimizer:
            undos[scheduler] = _if_skipped(_Contents(vars(scheduler)), is_closure)
    result = session.transact(undos, lambda: _transact(optimizer, others, action, is_closure))
    if not is_closure and before.keep_what_changed() > _LITTLE_MEMORY:
        session.settle()
    return result


def _if_skipped(contents: _Contents, always: bool) -> Undo:
    return lambda _, skipped: contents.restore() if skipped or always else None


def guarded_step(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def guarded(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (workers := list(_by_worker(optimizer).items())):
            return step(optimizer, *args, **kwargs)

        if workers[0][0].is_capturing and not all(
            g.get("capturable", True) for g in optimizer.param_groups
        ):
            raise RuntimeError(
                f"Attempting graph capture of step() for an instance of {type(optimizer).__name__} "
                "whose count of steps is on the CPU. Make it with capturable=True."
            )

        def guarding(closure: Any) -> Any:
            return functools.partial(_transact, optimizer, workers, closure, is_closure=True)

        if callable(kwargs.get("closure")):
            kwargs["closure"] = guarding(kwargs["closure"])
        elif args and callable(args[0]):
            args = guarding(args[0]), *args[1:]
        return _transact(optimizer, workers, functools.partial(step, optimizer, *args, **kwargs))

    return guarded


def _family(base: type) -> list[Any]:
    found: list[Any] = [base]
    for kind in found:
        found += [child for child in kind.__subclasses__() if child not in found]
    return found


def guard_steps(hook_step: Callable[..., Any]) -> Any:
    """Torch wraps the `step` of each class at its first use. Some may have been used already."""
    for kind in _family(Optimizer):
        if getattr(vars(kind).get("step"), "hooked", False):
            kind.step = guarded_step(kind.step)
    return staticmethod(lambda step: guarded_step(hook_step(step)))


def note_schedulers(_: Any) -> Any:
    def new(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        _schedulers.add(scheduler := object.__new__(cls))
        return scheduler

    return staticmethod(new)


def guard_scaler(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        session = None if torch.compiler.is_compiling() else _session_of_scaler(scaler, args)
        if session is None:
            return method(scaler, *args, **kwargs)
        undos: dict[Any, Undo] = {scaler: _Contents(vars(scaler)).restore}
        return session.transact(undos, functools.partial(method, scaler, *args, **kwargs))

    return guarded


def _session_of_scaler(scaler: Any, args: Any) -> Session | None:
    if (scale := internals.scale_of(scaler)) is not None:
        return session_of(scale)
    is_starting = args and isinstance(args[0], torch.device) and args[0].type == targets.TYPE.name
    return targets.resolve(args[0]).session if is_starting else None


def keep_counts_here(load: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(load)
    def load_state_dict(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        load(optimizer, *args, **kwargs)
        is_stock = type(optimizer).step.__module__.startswith("torch.optim.")
        if not is_stock or isinstance(optimizer, torch.optim.ASGD):  # Those may want them there.
            return
        places = [
            (state, name)
            for group in optimizer.param_groups
            if not any(map(group.get, ("capturable", "fused", "differentiable")))
            for state in filter(None, map(optimizer.state.get, group["params"]))
            for name in ("step", "mu_product")
            if isinstance(state.get(name), Tensor) and session_of(state[name])
        ]
        counts = [state[name] for state, name in places]
        here = transfers.expecting(counts, lambda: [count.cpu() for count in counts])
        for (state, name), count in zip(places, here, strict=True):
            state[name] = count

    return load_state_dict


def drop_failed_gradients(failed: Set[int]) -> None:
    """A local program would never have got as far as making them."""
    # Nothing leads from a gradient to its parameter, so all objects are searched, at C's speed.
    objects, kinds = gc.get_objects(), set(_family(Tensor))
    with internals.NoTorchFunction():
        for tensor in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
            if tensor.is_leaf and _has_failed(tensor.grad, failed):
                tensor.grad = None
