"""A plan is what to do for one signature: its template on the worker, and how to make results."""

from collections.abc import Sequence
from typing import Any

import torch

from ..protocol.commands import Template
from ..protocol.tensors import layout_of, packed
from . import internals, op_tables, prediction, rehearsal, settings, signatures, targets
from .operators import Operator
from .replies import Reply
from .storage import Blueprint
from .targets import Target

_GENERATION = 4096

Signature = tuple[Any, ...]
Arguments = Sequence[Any]


class _Argument:
    """A result that is one of the op's own arguments."""

    def __init__(self, key: int | str) -> None:
        self.key = key


def _argument(key: int | str, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if isinstance(key, str):
        return kwargs.get(key)
    return args[key] if key < len(args) else None


class Plan:
    """Queues the op, and returns results with the metadata that was predicted for them."""

    only_output: Blueprint | None = None

    def __init__(
        self, template: Template, target: Target, results: Any = None, is_large: bool = False
    ) -> None:
        self.session = target.session
        self.target = target
        self.handle = self.session.lease(self)
        self.is_large = is_large
        self._results = results
        if type(results) is Blueprint:
            self.only_output = results
        self.session.note("define", self.handle, tuple(template))

    def run(self, values: list[Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        result = self._build(self._results, values, args, kwargs)
        session = self.session
        session.queue.append(tuple(values))
        if len(session.queue) >= session.flush_at:
            session.spill()
        if self.is_large:
            session.flush()
        return result

    def _build(self, node: Any, values: list[Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        kind = type(node)
        if kind is _Argument:
            return _argument(node.key, args, kwargs)
        if kind is Blueprint:
            return node.make(values)
        if kind is tuple or kind is list:
            return kind([self._build(item, values, args, kwargs) for item in node])
        return node


class AskingPlan(Plan):
    """Waits for the worker to run the op and describe its results."""

    def __init__(self, template: Template, target: Target, signature: Signature, learns: bool):
        super().__init__(template, target)
        self._template = template
        self._signature = signature
        self._learns = learns

    def run(self, values: list[Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        session = self.session
        ticket = session.ticket()
        values.append(ticket.handle)
        session.queue.append(tuple(values))
        session.wait(ticket)
        if type(ticket.value) in (float, int, bool):
            return ticket.value
        written = [_argument(key, args, kwargs) for key in self._template.written]
        reply = Reply(self.target, ticket, prediction.tensors_in(written))
        result = reply.read()
        if self._learns and reply.is_all_new_and_dense:
            _remember(
                self._signature,
                _predicted_plan(self._signature, self._template, self.target, result),
            )
        return result


class _RehearsedPlan:
    handle, only_output = 0, None

    def __init__(self, operator: Operator) -> None:
        self._operator = operator

    def run(self, _: list[Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        return rehearsal.step(self._operator, args, kwargs)


# Two generations keep the cache bounded without bookkeeping on a hit. A plan that drops out
# frees its template on the worker.
plans: dict[Signature, Any] = {}
_older: dict[Signature, Any] = {}


def forget_plans() -> None:
    plans.clear()
    _older.clear()


settings.on_new_default_dtype.append(forget_plans)


def _remember(signature: Signature, plan: Plan) -> Plan:
    if len(plans) >= _GENERATION:
        _older.clear()
        _older.update(plans)
        plans.clear()
    plans[signature] = plan
    return plan


def plan_for(signature: Signature, args: Arguments, kwargs: dict[str, Any]) -> Any:
    operator: Operator = signature[0]
    if targets.thread.rehearsal:
        return _RehearsedPlan(operator)
    if plan := _older.get(signature):
        return _remember(signature, plan)
    entries = signature[1 : 1 + len(args) + len(kwargs)]
    written = [key for key in operator.written if _argument(key, args, kwargs) is not None]
    changed = prediction.tensors_in([_argument(key, args, kwargs) for key in written])
    target = _common_target(operator, entries, changed)
    target.session.connection.check()
    slots = list(map(signatures.slot_for, entries))
    template = Template(
        op=_wire_name(operator, args),
        device=str(target.device),
        args=slots[: len(args)],
        kwargs=dict(zip(kwargs, slots[len(args) :], strict=True)),
        written=written,
        overwrites=operator.overwrites,
        outputs=None,
    )
    try:
        result = prediction.predict(operator, target, args, kwargs)
    except prediction.AskWorker as ask:
        return _remember(signature, AskingPlan(template, target, signature, ask.learn))
    return _remember(signature, _predicted_plan(signature, template, target, result))


def _wire_name(operator: Operator, args: Arguments) -> Any:
    """Torch hands us a number where it had wrapped one in a tensor. Few ops take that back."""
    numbers = (i for i, arg in enumerate(args) if type(arg) in (int, float, bool, complex))
    if operator.base and operator.tensor_positions.intersection(numbers):
        if not internals.takes_numbers_as_tensors(operator.base):
            return f"aten::{operator.base}.*"
    return operator.name


def _common_target(operator: Operator, entries: Signature, changed: list[torch.Tensor]) -> Target:
    found = (
        signatures.place_of(entry, takes_host_tensors=operator.takes_host_tensors)
        for entry in signatures.leaves(entries)
    )
    places = dict.fromkeys(filter(None, found))
    places.update(dict.fromkeys(tensor.device for tensor in changed if tensor.is_cpu))
    remote = [place for place in places if isinstance(place, Target)]
    for target in remote:
        target.session.connection.check()
    if len(places) > 1 and not (operator.crosses_devices and len(remote) == len(places)):
        first, second = list(places)[:2]
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{first} and {second}! Move one with .to(). (in {operator.name})"
        )
    return remote[0] if remote else targets.resolve()


def _predicted_plan(signature: Signature, template: Template, target: Target, result: Any) -> Plan:
    operator: Operator = signature[0]
    opaque = op_tables.OPAQUE_OUTPUTS.get(operator.base, ())
    outputs: list[Any] = []
    count = 0

    def plan_result(value: Any, argument: int | str | None = None) -> Any:
        nonlocal count
        if isinstance(value, (tuple, list)) and argument is None:
            kind = list if isinstance(value, list) else tuple
            return kind(map(plan_result, value))
        count += 1
        if argument is not None:
            return _Argument(argument)
        if not isinstance(value, torch.Tensor):
            return value
        blueprint = Blueprint(target, packed(layout_of(value)), count - 1 in opaque)
        outputs.append((count - 1, blueprint.layout, blueprint.opaque))
        return blueprint

    returned = operator.returned
    if returned is None:
        results = plan_result(result)
    elif len(returned) > 1:
        results = tuple(plan_result(*pair) for pair in zip(result, returned, strict=True))
    else:
        results = plan_result(result, *returned) if returned else None
    return Plan(template._replace(outputs=outputs), target, results, operator.is_large)
