"""A plan is what to do for one signature: its template on the worker, and how to make results."""

from collections.abc import Callable, Sequence
from typing import Any

from .. import internals
from ..protocol import pickling
from ..protocol.templates import Template
from ..protocol.trees import tensors_in
from ..recovery import partial_writes
from ..tensors.replies import Reply
from ..tensors.storage import TensorFactory
from ..tensors.targets import Target
from ..wire.messages import Define
from .operators import Operator

Arguments = Sequence[Any]


class Argument:
    """A result that is one of the op's own arguments."""

    def __init__(self, key: int | str) -> None:
        self.key = key


def argument(key: int | str, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if isinstance(key, str):
        return kwargs.get(key)
    return args[key] if key < len(args) else None


class Plan:
    """Queues the op, and returns results with the metadata that was predicted for them."""

    only_output: TensorFactory | None = None

    def __init__(
        self, operator: Operator, template: Template, target: Target, results: Any
    ) -> None:
        self.session = target.session
        self.handle = self.session.new_handle(self)
        self.operator, self.target, self.results = operator, target, results
        if type(results) is TensorFactory and not (operator.is_factory or operator.written):
            self.only_output = results
        outputs = None if template.outputs is None else len(template.outputs)
        self.session.submit(Define(self.handle, pickling.dumps(tuple(template)), outputs))

    def run(self, values: list[Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        operator, session = self.operator, self.session
        result = self._build(self.results, values, args, kwargs)
        if operator.written_lists:
            self._count_writes(args, kwargs)
        session.submit(tuple(values))
        self.after(values)
        return result

    def after(self, command: Sequence[Any]) -> None:
        if self.operator.is_factory:
            partial_writes.note(command[-1])
        elif self.operator.mixes_into_self:
            partial_writes.note_write(self.session, command[1])
        elif self.operator.is_large:
            self.session.flush()

    def _count_writes(self, args: Arguments, kwargs: dict[str, Any]) -> None:
        """Torch leaves it to the kernel to give new versions to a list of tensors."""
        for key in self.operator.written_lists:
            internals.increment_versions(argument(key, args, kwargs))

    def _build(self, node: Any, values: list[Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        kind = type(node)
        if kind is Argument:
            return argument(node.key, args, kwargs)
        if kind is TensorFactory:
            return node.make(values)
        if kind is tuple or kind is list:
            return kind([self._build(item, values, args, kwargs) for item in node])
        return node


class AskingPlan(Plan):
    """Waits for the worker to run the op and describe its results."""

    def __init__(
        self,
        operator: Operator,
        template: Template,
        target: Target,
        on_result: Callable[[Any, bool], None] | None,
        predicted: Callable[[], Plan] | None = None,
    ) -> None:
        """`on_result` also learns whether a plan could make the same results.

        With `predicted`, the wait is only for that lesson, so it is no place to raise an error.
        """
        super().__init__(operator, template, target, None)
        self._written = template.written
        self._on_result = on_result
        self._predicted = predicted

    def run(self, values: list[Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        if self._predicted and self.session.thread().is_capturing:
            return self._run_as_predicted(values, args, kwargs)
        ticket = self.session.request(tuple(values))
        if not self._predicted:
            self.session.wait(ticket)
        elif not self.session.succeeds(ticket):
            return self._run_as_predicted(values, args, kwargs)
        if type(ticket.value) in (float, int, bool):
            return ticket.value if self.operator.returned != () else None
        written = tensors_in([argument(key, args, kwargs) for key in self._written])
        reply = Reply(self.target, ticket, written)
        result = reply.read()
        self._count_writes(args, kwargs)
        if self._on_result:
            self._on_result(result, reply.is_all_new_and_dense)
        return result

    def _run_as_predicted(self, values: list[Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        assert self._predicted
        plan = self._predicted()
        return plan.run([plan.handle, *values[1:]], args, kwargs)
