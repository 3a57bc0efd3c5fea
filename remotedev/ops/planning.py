"""Makes the plan for a signature that is new, and remembers it."""

from functools import partial
from typing import Any

import torch

from .. import internals
from ..native.base import TYPE
from ..protocol.names import ANY_OVERLOAD
from ..protocol.templates import Template
from ..protocol.tensors import without_overlap
from ..protocol.trees import tensors_in
from ..tensors import targets
from ..tensors.storage import TensorFactory
from ..tensors.targets import Target
from . import signatures, tables
from .meta import corrections, prediction, structured
from .meta.prediction import Output
from .operators import Operator
from .plans import Argument, Arguments, AskingPlan, Plan, argument

_GENERATION = 1024

Signature = tuple[Any, ...]  # The default dtype, then an entry for each argument.


class _MetaPlan:
    handle, only_output = 0, None

    def __init__(self, operator: Operator) -> None:
        self._operator = operator

    def run(self, _: list[Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        return structured.step(self._operator, args, kwargs)


class Planner:
    """The plans of one operator."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        # Two generations keep the cache bounded without bookkeeping on a hit. A plan that drops
        # out frees its template on the worker.
        self.plans: dict[Signature, Any] = {}
        self._older: dict[Signature, Any] = {}
        self._corrections: dict[Any, corrections.Correction | None] = {}

    def _remember(self, signature: Signature, plan: Plan) -> Plan:
        if len(self.plans) >= _GENERATION:
            self._older = self.plans.copy()
            self.plans.clear()
        self.plans[signature] = plan
        return plan

    def plan_for(self, signature: Signature, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if targets.thread.meta_target:
            return _MetaPlan(self._operator)
        plan = self._older.get(signature) or self._new_plan(signature, args, kwargs)
        return self._remember(signature, plan)

    def command(self, tensor: torch.Tensor, *more: Any) -> tuple[Any, list[Any]]:
        """For a transfer: the plan, which must outlive its queueing, and the command's start."""
        key: list[Any] = [None]
        values: list[Any] = [0]
        signatures.describe((tensor,), (), key, values)
        signature = (*key, *more)
        plan = self.plans.get(signature) or self.plan_for(signature, (tensor, *more), {})
        values[0] = plan.handle
        return plan, values

    def _new_plan(self, signature: Signature, args: Arguments, kwargs: dict[str, Any]) -> Plan:
        operator = self._operator
        template, target = _template_for(operator, signature, args, kwargs)
        plan_with = partial(_predicted_plan, operator, template, target)

        def learn_results(result: Any, is_plain: bool) -> None:
            if is_plain:
                self._remember(signature, plan_with(prediction.outputs_of(result)))

        try:
            predicted, is_certain = prediction.predict(operator, target, args, kwargs)
        except prediction.AskWorker as ask:
            return AskingPlan(operator, template, target, learn_results if ask.learn else None)
        if is_certain:
            return plan_with(predicted)
        kind = (
            target,
            template.autocast,
            corrections.kind_of([args, list(kwargs.items()), predicted]),
        )
        if (correction := self._corrections.get(kind)) is not None:
            return plan_with(corrections.apply(correction, predicted))

        def learn_kind(result: Any, is_plain: bool) -> None:
            if len(self._corrections) >= _GENERATION:
                self._corrections.clear()
            opaque = tables.OPAQUE_OUTPUTS.get(operator.base, ())
            learned = self._corrections[kind] = corrections.learn(predicted, result, opaque)
            learn_results(result, is_plain or learned is not None)

        return AskingPlan(operator, template, target, learn_kind, partial(plan_with, predicted))


def _template_for(
    operator: Operator, signature: Signature, args: Arguments, kwargs: dict[str, Any]
) -> tuple[Template, Target]:
    entries = signature[1 : 1 + len(args) + len(kwargs)]
    written = [key for key in operator.written if argument(key, args, kwargs) is not None]
    changed = tensors_in([argument(key, args, kwargs) for key in written])
    target = _common_target(operator, entries, changed)
    target.session.check()
    slots = list(map(signatures.slot_for, entries))
    template = Template(
        op=_wire_name(operator, args),
        device=str(target.device),
        args=slots[: len(args)],
        kwargs=dict(zip(kwargs, slots[len(args) :], strict=True)),
        written=written,
        overwrites=operator.overwrites,
        # A CPU that stands in for CUDA must not add its own policy to CUDA's.
        autocast=None if TYPE.is_cuda and target.device.type == "cpu" else operator.autocast,
        outputs=None,
    )
    return template, target


def _wire_name(operator: Operator, args: Arguments) -> Any:
    """Torch hands us a number where it had wrapped one in a tensor. Few ops take that back."""
    numbers = [i for i, arg in enumerate(args) if type(arg) in (int, float, bool, complex)]
    if operator.base and operator.tensor_positions.intersection(numbers):
        if not internals.takes_numbers_as_tensors(operator.base):
            return f"aten::{operator.base}.{ANY_OVERLOAD}"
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
        target.session.check()
    if len(places) > 1 and not (operator.crosses_devices and len(remote) == len(places)):
        first, second = list(places)[:2]
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{first} and {second}! Move one with .to(). (in {operator.name})"
        )
    return remote[0] if remote else targets.resolve()


def _predicted_plan(operator: Operator, template: Template, target: Target, result: Any) -> Plan:
    opaque = tables.OPAQUE_OUTPUTS.get(operator.base, ())
    outputs: list[Any] = []
    count = 0

    def plan_result(value: Any, key: int | str | None = None) -> Any:
        nonlocal count
        if isinstance(value, (tuple, list)) and key is None:
            kind = list if isinstance(value, list) else tuple
            return kind(map(plan_result, value))
        count += 1
        if key is not None:
            return Argument(key)
        if not isinstance(value, Output):
            return value
        meta = value.meta if operator.is_factory else without_overlap(value.meta)
        outputs.append((count - 1, meta, count - 1 in opaque))
        return TensorFactory(target, meta)

    returned = operator.returned
    if returned is None:
        results = plan_result(result)
    elif len(returned) > 1:
        results = tuple(plan_result(*pair) for pair in zip(result, returned, strict=True))
    else:
        results = plan_result(result, *returned) if returned else None
    return Plan(operator, template._replace(outputs=outputs), target, results)
