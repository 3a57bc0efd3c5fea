"""The one path that every op takes: find its plan, make its outputs, queue its command."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import get_default_dtype

from ..protocol.settings import get_determinism, get_warn_only
from . import op_tables, planning, settings
from .operators import Operator, operator_named
from .planning import plans
from .signatures import EXACT, describe


def kernel_for(operator: Operator | str) -> Callable[..., Any]:
    """A kernel for an operator. One given by name is looked up at its first call."""
    known: Any = None
    data: Any = None
    groups: tuple[str, ...] = ()
    exact_numbers = False
    seen = settings.state

    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal known, data, groups, exact_numbers
        if known is None:
            found = operator_named(operator) if isinstance(operator, str) else operator
            exact_numbers = found.base in op_tables.SHAPED_BY_NUMBERS
            data, groups, known = found.data_arguments, found.setting_groups, found
        if (get_default_dtype(), get_determinism(), get_warn_only()) != seen.basic:
            settings.follow()
        if groups:
            settings.check(groups)
        key: list[Any] = [known]
        values: list[Any] = [0]
        describe(args, data, key, values)
        if kwargs:
            named = [position for position, name in enumerate(kwargs) if name in data]
            describe(kwargs.values(), named, key, values)
            key.append(tuple(kwargs))
        if exact_numbers:
            key.append((EXACT, repr([args, kwargs.get("step")])))
        signature = tuple(key)
        plan = plans.get(signature) or planning.plan_for(signature, args, kwargs)
        values[0] = plan.handle
        blueprint = plan.only_output
        if blueprint is None:
            return plan.run(values, args, kwargs)
        result = blueprint.make(values)
        session = plan.session
        session.queue.append(tuple(values))
        if len(session.queue) >= session.flush_at:
            session.spill()
        return result

    return kernel


@cache
def generic(name: str) -> Callable[..., Any]:
    return kernel_for(name)


def fallback(op: Any, *args: Any, **kwargs: Any) -> Any:
    """For ops that had no kernel to register when the backend was."""
    return generic(op.name())(*args, **kwargs)
