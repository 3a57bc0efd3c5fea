"""Pickles the variables that functions share, so that they share them on the worker too.

cloudpickle gives each function cells of its own, and a module other globals than its functions.
"""

import operator
import types
from typing import Any

_MODULE_NAMES = ("__name__", "__package__", "__path__", "__file__")


class StandIn:
    """Takes the place of `real` in a pickle, and is empty until a function fills it."""

    def __init__(self, real: Any, *reduced: Any) -> None:
        self.real = real
        self.reduced = reduced

    def __reduce__(self) -> Any:
        return self.reduced


class Scopes(dict[int, StandIn]):
    """By the id of a cell, or of a module's globals."""

    def _cell(self, cell: types.CellType) -> StandIn:
        return self.setdefault(id(cell), StandIn(cell, types.CellType, ()))

    def _globals(self, real: dict[str, Any]) -> StandIn:
        if id(real) not in self:
            basics = {name: real[name] for name in _MODULE_NAMES if name in real}
            module = StandIn(real, types.ModuleType, (str(real.get("__name__")),), basics)
            self[id(real)] = StandIn(real, vars, (module,))
        return self[id(real)]

    def function(self, function: types.FunctionType, reduced: Any) -> Any:
        make, (code, _, name, defaults, _), *rest = reduced
        cells = tuple(map(self._cell, function.__closure__ or ())) or None
        return make, (code, self._globals(function.__globals__), name, defaults, cells), *rest

    def module(self, module: types.ModuleType) -> Any:
        state = {name: value for name, value in vars(module).items() if name != "__builtins__"}
        return operator.getitem, (self._globals(vars(module)).reduced[1], 0), state
