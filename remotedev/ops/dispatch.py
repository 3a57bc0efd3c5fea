"""The one path that every op takes: find its plan, make its outputs, queue its command."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import get_autocast_dtype, get_default_dtype, is_autocast_enabled

from ..native.base import TYPE
from ..native.choice import compiled
from ..protocol.settings import get_determinism, get_warn_only
from . import fast_path, settings, tables
from .operators import Operator, operator_named
from .planning import Planner
from .plans import Plan
from .signatures import EXACT, describe


def kernel_for(operator: Operator | str) -> Callable[..., Any]:
    """A kernel for an operator. One given by name is looked up at its first call."""
    planner: Any = None
    plans: Any = None
    data: Any = None
    native: Any = None
    name = b""
    groups: tuple[str, ...] = ()
    exact_numbers = calls_other_ops = False
    seen, tiny = settings.state, sys.float_info.min

    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal planner, plans, data, groups, exact_numbers, calls_other_ops, native, name
        if plans is None:
            found = operator_named(operator) if isinstance(operator, str) else operator
            exact_numbers = found.base in tables.SHAPED_BY_NUMBERS
            data, groups, planner = found.data_arguments, found.setting_groups, Planner(found)
            native, name = found.base and compiled(), str(found.name).encode()
            calls_other_ops, plans = found.calls_other_ops, planner.plans
        dtype = get_default_dtype()
        if (dtype, get_determinism(), get_warn_only(), tiny * 0.5 == 0) != seen.basic:
            settings.follow()
        if groups:
            settings.check(groups)
        key: list[Any] = [dtype]
        values: list[Any] = [0]
        describe(args, data, key, values)
        if kwargs:
            named = [position for position, name in enumerate(kwargs) if name in data]
            describe(kwargs.values(), named, key, values)
            key.append(tuple(kwargs))
        if exact_numbers:
            key.append((EXACT, repr([args, kwargs.get("step")])))
        if calls_other_ops and is_autocast_enabled(TYPE.name):
            key.append((EXACT, get_autocast_dtype(TYPE.name)))
        signature = tuple(key)
        known = plans.get(signature)
        plan = known or planner.plan_for(signature, args, kwargs)
        values[0] = plan.handle
        # Not at its first use, since most new shapes never come again.
        if type(known) is Plan and native and native.is_missing_plan(name):
            fast_path.cache(native, name, plan, values)
        factory = plan.only_output
        if factory is None:
            return plan.run(values, args, kwargs)
        result = factory.make(values)
        plan.session.submit(tuple(values))
        return result

    return kernel


generic = cache(kernel_for)
