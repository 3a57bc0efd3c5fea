"""One Python call on a worker: a command, a reply, and bringing its side effects back."""

import pickle
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..internals import breaks_graphs
from ..kernels import remote_autograd
from ..ops import settings
from ..protocol import generators
from ..protocol.internals import gradient_hooks, pytree_nodes
from ..session import reports
from ..session.connection import Ticket
from ..tensors.replies import Reply
from ..tensors.targets import TYPE, Target
from ..transfer import downloads
from ..wire.calls import Call, CallResults, Result
from . import aliases
from .changes import Edits
from .pickling import Packer, Proxies


@breaks_graphs
def run(
    proxies: Proxies,
    target: Target,
    function: Any,
    args: Any,
    kwargs: Any,
    *,
    result: Result = "value",
) -> Any:
    if not callable(function):
        raise TypeError(f"expected a function to call on the worker, not {function!r:.100}")
    packer = Packer(proxies, target, lambda _: None)
    return call(packer, function, args, kwargs, result=result, watch=result != "job")


@breaks_graphs
def call(
    packer: Packer,
    function: str | Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    result: Result = "value",
    watch: bool = True,
) -> Any:
    """Call a function, or the worker's own function of that name."""
    return finish(start(packer, function, args, kwargs, result=result, watch=watch))


class Started(NamedTuple):
    packer: Packer
    ticket: Ticket


def start(
    packer: Packer,
    function: str | Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    result: Result = "value",
    watch: bool = True,
    kind: type[Call] = Call,
) -> Started:
    target, session = packer.target, packer.target.session
    session.check()
    wire_function = function if isinstance(function, str) else packer.function(function)
    arguments = packer.pack((tuple(args), kwargs), "an argument")
    if packer.companions:
        packer.pack(packer.companions[:], "a module")
    aliases.join_copies(packer)
    mirrors = [mirror.outgoing(packer) for mirror in packer.mirrors]
    autocast = torch.get_autocast_dtype(TYPE.name) if torch.is_autocast_enabled(TYPE.name) else None
    request = kind(
        device=str(target.device),
        function=wire_function,
        arguments=arguments,
        attachments=packer.attachments,
        mirrors=mirrors,
        grad_enabled=torch.is_grad_enabled(),
        inference=torch.is_inference_mode_enabled(),
        autocast=autocast,
        watch=watch,
        streams=_streams() if packer.draws and packer.follows_streams else {},
        hooked=_hooked(packer),
        result=result,
    )
    settings.follow_all()
    settings.check(("python",))
    if result == "job":  # It takes the streams along, and what follows must not repeat its draws.
        for generator in map(generators.global_generator, request.streams):
            generator.seed(int(generator.random() * 2**32))
    return Started(packer, session.request(request))


def _streams() -> dict[str, bytes]:
    names = [name for name in generators.GLOBAL_STREAMS if name.partition(".")[0] in sys.modules]
    return {n: pickle.dumps(generators.state_of(generators.global_generator(n))) for n in names}


def _hooked(packer: Packer) -> list[Any]:
    found: list[Any] = []
    for index, copy in enumerate(packer.inputs):
        tensor = packer.originals.get(index, copy)
        is_tracked = isinstance(tensor, Tensor) and tensor.requires_grad
        if is_tracked and tensor.is_leaf and any(gradient_hooks(tensor)):
            found.append(index)
    for index, mirror in enumerate(packer.mirrors):
        found += [(index, n) for n, node in mirror.hooked_nodes() if node is not packer.caller]
    return found


def finish(started: Started, *, counted: bool = True) -> Any:
    packer, ticket = started
    session = packer.target.session
    try:
        session.wait(ticket, counted=counted)
    except BaseException:
        for mirror in packer.mirrors:
            mirror.distrust_worker()
        raise
    reply = CallReply(packer, ticket)
    result = reply.read()
    reply.bring_back_changes()
    if error := ticket.value["raised"]:
        raise session.decoding(reports.rebuild_error, error | {"op": "Call", "on": session.name})
    return result


class CallReply(Reply):
    message: CallResults

    def __init__(self, packer: Packer, ticket: Ticket) -> None:
        super().__init__(packer.target, ticket, packer.inputs)
        self.packer = packer
        self._gradients: list[tuple[int, Any]] = []
        self._cut_off: list[Tensor] = []
        self._edits: Edits | None = None
        self._streams: dict[str, Any] = {}
        self._remote_graph: remote_autograd.RemoteGraph | None = None
        self.tags |= {
            "container": self._container,
            "module": lambda index, number: packer.mirrors[index].known_node(number),
            **{tag: partial(make, self) for tag, make in packer.proxies.makers.items()},
        }

    def tensor(self, index: int) -> Tensor:
        made = super().tensor(index)
        return self.packer.known_as(made) if type(made) is torch.nn.Parameter else made

    def adopt(self, index: int, holder: object) -> int:
        """Have the worker keep one of the reply's objects until `holder` dies."""
        handle = self.target.session.new_handle(holder)
        self.objects.append((index, handle))
        return handle

    def _container(self, whole: list[Any], context: Any, *children: Any) -> Any:
        kind = reports.known_class(*whole[2])
        if kind in pytree_nodes:
            values, plain = list(map(self.decode, children)), self.decode(context)
            return pytree_nodes[kind].unflatten_fn(values, plain)
        if kind and issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return tuple.__new__(kind, map(self.decode, children))
        return self.decode(whole)

    def contents(self) -> Any:
        for index, description in self.message["modules"]:
            self.packer.mirrors[index].refresh(self, description)
        self._gradients = [(i, self.decode(node)) for i, node in self.message["gradients"]]
        value = super().contents()
        self._streams = self.decode(self.message["streams"])
        if changes := self.message["changes"]:
            self._edits = Edits(self.packer, self, changes)
        if graph := self.message["graph"]:
            outputs = [self.decode(name) for name in graph["outputs"]]
            self._remote_graph = remote_autograd.RemoteGraph(
                token=self.tensor(graph["token"]),
                inputs=[self.inputs[index] for index in graph["inputs"]],
                frozen=[self.inputs[index] for index in graph["frozen"]],
                outputs=outputs,
                masks=[int(mask, 16) for mask in graph["masks"]] if graph["masks"] else None,
                rewritten=[self.inputs[i] for tag, i in graph["outputs"] if tag == "input"],
            )
        self._cut_off = list(map(self.tensor, self.message["cut_off"]))
        return value

    def bring_back_changes(self) -> None:
        message, inputs, originals = self.message, self.inputs, self.packer.originals
        written = [inputs[index] for index in message["written"]]
        if written:
            torch.autograd.graph.increment_version([t for t in written if not t.is_inference()])
        if self._remote_graph:
            remote_autograd.attach(self._remote_graph)
        if self._cut_off:
            remote_autograd.cut_off(self._cut_off)
        changed = {*message["written"], *(index for index, _ in message["moved"])}
        if returned := changed & set(originals) | self.packer.always_returned:
            downloads.expecting(  # In one round trip: Adam has a step count for each parameter.
                [inputs[index] for index in returned if originals[index].is_cpu],
                partial(self._copy_back, returned),
            )
        for index, requires_grad in message["requires_grad"]:
            originals.get(index, inputs[index]).requires_grad_(requires_grad)
        interior = []
        for index, gradient in self._gradients:
            tensor: Tensor = originals.get(index, inputs[index])
            if tensor.is_leaf:
                tensor.grad = None if gradient is None else gradient.to(tensor.device)
            elif gradient is not None:
                interior.append((tensor, gradient.to(tensor.device)))
        if interior:  # The call ran backward as far as its arguments. The rest of the way is here.
            torch.autograd.backward(*zip(*interior, strict=True))
        for name in generators.GLOBAL_STREAMS:
            if name in self._streams:
                generators.set_state(generators.global_generator(name), self._streams[name])
        if self._edits:
            self._edits.apply()

    def _copy_back(self, indexes: set[int]) -> None:
        for index in indexes:
            _copy_back(self.packer.originals[index], self.inputs[index])


def _copy_back(original: Tensor, copy: Tensor) -> None:
    with torch.set_grad_enabled(
        torch.is_grad_enabled() and not (original.is_leaf and original.requires_grad)
    ):
        if (original.shape, original.dtype) == (copy.shape, copy.dtype):
            original.copy_(copy)
        else:
            original.data = copy.detach().to(original.device)
