"""Runs Python code for the client: `dev.run`, and the methods of objects and modules."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ...protocol import generators, packages
from ...protocol.values import describe_error
from ...wire.calls import Call, CallResults, Changes, KeptGraph
from .. import jobs
from ..device.devices import Devices
from ..failures import Failures
from ..kernels import autograd
from ..port import Port
from ..results import Results, methods_of
from ..store import Store
from . import iterables, kept, lending, sharing, streams
from .changes import Watch
from .classes import Classes
from .inputs import Input, handles_in, parameter_at, tensor_at
from .modules import Mirrored
from .sources import ClientSources
from .unpickling import Unpickler, load_code, missing_package, register_models

_AS_IT_IS = contextlib.nullcontext()


def _load_own_state(module: nn.Module, state: dict[str, Any]) -> Any:
    return tuple(module.load_state_dict(state, strict=False))


def _attribute(owner: Any, name: str) -> tuple[bool, Any]:
    if name in methods_of(owner):
        return True, None
    return False, operator.attrgetter(name)(owner)


def _refill(owner: Any, name: str, value: Any) -> None:
    """In place, since other objects may hold the same container."""
    *path, name = name.split(".")
    owner = functools.reduce(getattr, path, owner)
    current = getattr(owner, name)
    if isinstance(current, (dict, set)):
        current.clear()
        current.update(value)
    elif isinstance(current, (list, bytearray)) or hasattr(current, "__array__"):
        current[:] = value
    else:
        setattr(owner, name, value)


def _set_class(module: nn.Module, kind: type, members: list[str]) -> None:
    """Unpickling a class again adds members to it, but removes none."""
    for name, member in list(vars(kind).items()):
        if isinstance(member, property) and name not in members:
            delattr(kind, name)
    module.__class__ = kind


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "call": lambda owner, /, *args, **kwargs: owner(*args, **kwargs),
    "method": lambda owner, name, /, *args, **kwargs: getattr(owner, name)(*args, **kwargs),
    "attribute": _attribute,
    "identity": lambda value: value,
    "hold": iterables.hold,
    "refill": _refill,
    "set_class": _set_class,
    "package_digest": packages.digest_of,
    "package_stamp": lending.stamp,
    "package_archive": lending.archive,
    **{f.__name__: f for f in (lending.named, lending.repeat, lending.members)},
    **kept.FUNCTIONS,
    "load_state": _load_own_state,
    "operator": lambda owner, name, *args: getattr(operator, name)(owner, *args),
    **{f.__name__: f for f in (setattr, delattr, len, iter, next, str, bool, dir)},
}


class _CallResults(Results):
    """Also knows the modules that the client mirrors."""

    def __init__(self, store: Store, inputs: list[Any], mirrors: list[Mirrored]) -> None:
        super().__init__(store, inputs)
        self._mirrors = mirrors
        self.held: dict[int, list[Any]] = {}  # Tensors that came with an object, by id.
        self._watch: Watch | None = None  # While its changes are being encoded.

    @property
    def has_objects(self) -> bool:
        return bool(self._objects)

    def changes(self, watch: Watch) -> Changes | None:
        self._watch = watch
        try:
            changes = watch.describe(self.encode)
        finally:
            self._watch = None
        return changes if changes["edits"] or changes["lost"] else None

    def _encode(self, value: Any) -> Any:
        reference = self._watch and self._watch.reference(value, self.encode)
        return reference or super()._encode(value)

    def keep(self, value: Any, methods: list[str] | None = None) -> list[Any]:
        if self._watch and methods is None:
            self._watch.check_separate(value)
        return super().keep(value, methods)

    def other(self, value: Any) -> Any:
        if id(value) in self.held:
            return self.held[id(value)]
        for index, mirror in enumerate(self._mirrors):
            if id(value) in mirror.numbers:
                return ["module", index, mirror.numbers[id(value)]]
        if type(value) is jobs.Job and not any(value is each for each in self._inputs):
            return ["job", self.keep(value, [])[1]]
        return super().other(value)


class Calls:
    def __init__(self, store: Store, failures: Failures, devices: Devices, port: Port) -> None:
        self._store = store
        self._failures = failures
        self._devices = devices
        self._port = port
        self._functions = _FUNCTIONS | {
            "move_parameters": functools.partial(kept.move_parameters, store)
        }
        self.sources = ClientSources()
        self.settings: sharing.Settings | None = None

    def run(self, call: Call) -> Any:
        ticket, mirrors_sent = call.ticket, call.mirrors
        store, device = self._store, torch.device(call.device)
        self._devices.select(device)
        mirrors: list[Mirrored] = [store.table[handle][0] for handle, _, _ in mirrors_sent]
        if self._failures.failed and self._failures.blame(_handles(call, mirrors)):
            return None
        if jobs.unfinished and any(_is_in_job(mirror.nodes[0]) for mirror in mirrors):
            raise RuntimeError(
                "a job is using this module, and a call would reset its mode and its gradients. "
                "Wait for the job, or cancel it. Its parameters can be read meanwhile."
            )
        if call.result == "job" and call.hooked:
            raise RuntimeError(
                "a job cannot run a hook, or a replaced forward, that is on the client. Remove it, "
                "or register it inside the job."
            )
        if jobs.unfinished:
            self._check_beside_job(call)
        values: list[Any] = []
        inputs: dict[int, Input] = {}
        for mirror, (_, state, _) in zip(mirrors, mirrors_sent, strict=True):
            if mirror.before_job and mirror.before_job == mirror.snapshot():
                mirror.before_job = None
            if state and not mirror.before_job:  # Otherwise it would undo what the job did.
                mirror.follow(store, *state)
        for kind, *details in call.attachments:
            values.append(self._attachment(kind, details, mirrors))
            if isinstance(values[-1], Input):
                inputs[len(values) - 1], values[-1] = values[-1], values[-1].tensor
        for mirror, (_, _, gradients) in zip(mirrors, mirrors_sent, strict=True):
            for index, (tensor, role) in enumerate(mirror.tensors):
                gradient = tensor_at(store, gradients[index]) if index in gradients else None
                inputs[len(values)] = Input(tensor, role, gradient, is_copy=False)
                if mirror.before_job:
                    inputs[len(values)].placement = mirror.before_job[1][index]
                values.append(tensor)
        before = [m.before_job[0] if m.before_job else m.fingerprint() for m in mirrors]
        self.sources.check(values)
        classes = Classes()
        load = functools.partial(self._load, call, values, inputs, classes)
        function, watch = self._port.interruptibly(ticket, load)
        job, function = (function, type(None)) if call.result == "job" else (None, function)
        lends_streams = call.streams and not (job or jobs.unfinished)
        drawn: dict[str, Any] = {}
        value = error = None
        try:
            with (
                streams.following(call.streams, drawn) if lends_streams else _AS_IT_IS,
                _refusing_hooks(call, values, mirrors) if call.hooked else _AS_IT_IS,
            ):
                value = self._port.interruptibly(ticket, lambda: _invoke(call, function))
        except Exception as raised:
            if self._devices.ruined():
                raise
            # What it changed before it raised has to come back too.
            error = describe_error(raised, with_traceback=True)
        finally:
            _restore_thread_state()
        for mirror in mirrors:
            mirror.before_job = mirror.snapshot() if job else None
        if job and not error:
            value = jobs.Job(functools.partial(self._invoke_aside, call, job), values)
            inputs, before = {}, []  # They are the job's from here on.
        results = store.table[ticket] = _CallResults(store, values, mirrors)
        results.records_history = call.grad_enabled and any(x.tracked for x in inputs.values())
        for index, (kind, handle, *_) in enumerate(call.attachments):
            for number, tensor in enumerate(store.table[handle][1] if kind == "object" else ()):
                results.held[id(tensor)] = ["held", index, number]
        written, moved, new_gradients, frozen = _changes(inputs, results)
        modules = [
            [index, mirror.describe(results)]
            for index, (mirror, fingerprint) in enumerate(zip(mirrors, before, strict=False))
            if mirror.fingerprint() != fingerprint
        ]
        if call.result == "proxy" and not error:
            encoded = _proxy(value, device, results)
        elif call.result == "mirror" and isinstance(value, nn.Module):
            encoded = _mirror(value, results)
        else:
            encoded = results.encode(value)
        changes = results.changes(watch) if watch else None
        has_objects = mirrors or any(kind == "object" for kind, *_ in call.attachments)
        if has_objects or results.has_objects or isinstance(call.function, str):
            classes.hold()
        graph, cut_off = _graph(inputs, results, device) if call.grad_enabled else (None, [])
        reply: CallResults = {
            **results.message(encoded, moved),
            "changes": changes,
            "streams": results.encode(drawn),
            "raised": error,
            "written": written,
            "gradients": new_gradients,
            "requires_grad": frozen,
            "modules": modules,
            "graph": graph,
            "cut_off": cut_off,
        }
        return reply, results.blob

    def _invoke_aside(self, call: Call, function: Callable[[], Any]) -> Any:
        self._devices.select(torch.device(call.device))  # Each thread has a current device.
        try:
            with streams.following(call.streams, {}):
                return _invoke(call, function)
        finally:
            if self.settings:
                self.settings.restore_after_job()

    def _check_beside_job(self, call: Call) -> None:
        held = [self._store.table[each[1]][0] for each in call.attachments if each[0] == "object"]
        is_users = not isinstance(call.function, str)
        if is_users or call.function == "method":
            if any(isinstance(x, torch.optim.Optimizer) and jobs.is_in_job(x) for x in held):
                raise RuntimeError("a job is using this optimizer. Wait for the job, or cancel it.")
        if call.result == "job":
            return
        if call.streams and (is_users or call.function in ("call", "method")):
            raise sharing.refusal_to_draw("a call whose code names `random` or `numpy.random`")
        if is_users and self.settings and self.settings.dtype != torch.get_default_dtype():
            raise sharing.refusal_of_dtype(self.settings)

    def _attachment(self, kind: str, details: list[Any], mirrors: list[Mirrored]) -> Any:
        store = self._store
        match kind, details:
            case "tensor", [location, role, is_parameter, gradient, is_copy]:
                leaf = (parameter_at if is_parameter else tensor_at)(store, location)
                if jobs.is_in_job(leaf):  # The same memory, but not the job's gradient.
                    leaf = nn.Parameter(leaf.detach(), requires_grad=False)
                return Input(leaf, role, gradient and tensor_at(store, gradient), is_copy)
            case "object", [handle]:
                return store.table[handle][0]
            case "kept", [name]:
                return kept.values[name]
            case "generator", [handle]:
                return store.table[handle]
            case "module", [index, number]:
                return mirrors[index].nodes[number]
            case "device", [name]:
                return torch.device(name)
            case "code", [handle]:
                if isinstance(store.table[handle], bytes):
                    store.table[handle] = load_code(store.table[handle])
                return store.table[handle]
        raise ValueError(f"unknown attachment {kind!r}")

    def _load(
        self, call: Call, values: list[Any], inputs: dict[int, Input], classes: Classes
    ) -> tuple[Callable[[], Any], Watch | None]:
        def unpickle() -> tuple[Any, ...]:
            if isinstance(call.function, str):
                unpickler = Unpickler(call.arguments, values, classes)
                return self._functions[call.function], *unpickler.load(), unpickler.memo.copy()
            data = self._store.table[call.function] + call.arguments
            unpickler = Unpickler(data, values, classes)
            return unpickler.load(), *unpickler.load(), unpickler.memo.copy()

        try:
            function, args, kwargs, memo = classes.load(unpickle, beside_job=bool(jobs.unfinished))
        except ModuleNotFoundError as error:
            raise missing_package(error) from None
        copies = [given.tensor for given in inputs.values() if given.is_copy]
        classes.join_twins(memo.values())
        register_models(memo.values())
        memo = memo if call.watch else {}
        if (
            call.result == "proxy"
        ):  # The copies are the new object's own, but its draws must not recur.
            memo = {n: each for n, each in memo.items() if generators.state_of(each) is not None}
        watch = Watch(memo, values, copies) if memo else None
        return lambda: function(*args, **kwargs), watch


def _invoke(call: Call, function: Callable[[], Any]) -> Any:
    kind = call.device.partition(":")[0]
    with (
        torch.inference_mode() if call.inference else _AS_IT_IS,
        torch.autocast(kind, call.autocast) if call.autocast else _AS_IT_IS,
    ):
        torch.set_grad_enabled(call.grad_enabled)
        return function()


@contextlib.contextmanager
def _refusing_hooks(call: Call, values: list[Any], mirrors: list[Mirrored]) -> Iterator[None]:
    """Raise at the moment when a hook that is on the client should run."""

    running = [True]  # A copy that the call makes of a module keeps the hook.

    def refuse(*_: Any) -> None:
        if not running:
            return
        raise RuntimeError(
            "this call reached a hook, or a replaced forward, that would never run, because it is "
            "on the client and the call is on the worker. Register it there, inside dev.run(), or "
            "call the module and backward() from the client."
        )

    with contextlib.ExitStack() as stack:
        stack.callback(running.clear)
        for each in call.hooked:
            if isinstance(each, int):
                stack.enter_context(values[each].register_hook(refuse))
            else:
                node = mirrors[each[0]].nodes[each[1]]
                stack.enter_context(node.register_forward_pre_hook(refuse, prepend=True))
        yield


def _restore_thread_state() -> None:
    torch.set_grad_enabled(True)
    sys.stdout.flush()
    sys.stderr.flush()


def _handles(call: Call, mirrors: list[Mirrored]) -> list[int]:
    """The storages that the call reads. A failed gradient bars it as a failed tensor does."""
    locations: list[Any] = []
    handles = []
    for kind, *details in call.attachments:
        if kind == "tensor":
            locations += filter(None, (details[0], details[3]))
    for mirror, (_, state, gradients) in zip(mirrors, call.mirrors, strict=True):
        locations += gradients.values()
        if state:
            locations += [location for location, _ in state[1]]
        else:
            handles += mirror.handles
    return handles + [handle for location in locations for handle in handles_in(location)]


def _changes(inputs: dict[int, Input], results: Results) -> tuple[list[Any], ...]:
    written, moved, gradients, frozen = [], [], [], []
    for index, given in inputs.items():
        if given.was_written():
            written.append(index)
        if given.was_moved():
            moved.append([index, results.add_tensor(given.tensor)])
        if given.leaf.is_leaf:
            if given.leaf.grad is not given.gradient:
                gradients.append([index, results.encode(given.leaf.grad)])
            if given.leaf.requires_grad != given.tracked:
                frozen.append([index, given.leaf.requires_grad])
    return written, moved, gradients, frozen


def _proxy(value: Any, device: torch.device, results: Results) -> Any:
    if isinstance(value, torch.Tensor):
        return results.encode(value)
    if not isinstance(value, nn.Module):
        return results.keep(value)
    # One that its factory has placed, perhaps over several devices, stays where it is.
    if all(tensor.is_cpu for tensor in (*value.parameters(), *value.buffers())):
        value.to(device)
    return _mirror(value, results)


def _mirror(module: nn.Module, results: Results) -> Any:
    mirror = Mirrored(module)
    description = mirror.describe(results)
    if jobs.unfinished and _is_in_job(module):
        mirror.join_job()
    return ["mirror", results.keep(mirror, [])[1], description]


def _is_in_job(module: nn.Module) -> bool:
    return jobs.is_in_job(module, *module.parameters())


def _graph(
    inputs: dict[int, Input], results: Results, device: torch.device
) -> tuple[KeptGraph | None, list[Any]]:
    """Which results join the client's graph, and which have a history that cannot."""
    outputs = [(["tensor", i], t) for i, t in enumerate(results.tensors) if t.grad_fn is not None]
    outputs += [(["input", i], x.tensor) for i, x in inputs.items() if x.has_new_history()]
    tracked = [index for index, given in inputs.items() if given.tracked]
    leaves = [inputs[index].leaf for index in tracked]
    masks, predictable = [0] * len(outputs), True
    if tracked and outputs:
        masks, predictable = autograd.reach(leaves, [tensor for _, tensor in outputs])
    joined = [index for index, mask in enumerate(masks) if mask or not predictable]
    cut_off = [
        name[1] for i, (name, _) in enumerate(outputs) if i not in joined and name[0] == "tensor"
    ]
    if not joined:
        return None, cut_off
    frozen = [i for i, x in inputs.items() if not x.tracked and isinstance(x.leaf, nn.Parameter)]
    saved = [*leaves, *(inputs[index].leaf for index in frozen)]
    token = autograd.token_for(leaves, [outputs[index][1] for index in joined], device, saved)
    graph: KeptGraph = {
        "token": results.add_tensor(token),
        "inputs": tracked,
        "frozen": frozen,
        "outputs": [outputs[index][0] for index in joined],
        "masks": [hex(masks[index]) for index in joined] if predictable else None,
    }
    return graph, cut_off
