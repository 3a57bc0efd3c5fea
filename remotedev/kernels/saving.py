"""`torch.save` empties its file first, so an error must be found before that."""

import contextlib
import functools
import pickle
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ..protocol.tensors import is_wrapper
from ..session.session import Session
from ..tensors.storage import handles_of, session_of
from ..wire.messages import Check


class _Nowhere:
    def write(self, _: Any) -> None:
        """Only what the pickler meets matters."""


class _Finder(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(_Nowhere(), 5)
        self.handles: defaultdict[Session, list[int]] = defaultdict(list)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not is_wrapper(value):
            if session := session_of(value):
                self.handles[session] += handles_of(value)
            return 0
        # Another `pickle_module` may take a lambda, which would stop this one.
        is_lambda = isinstance(value, types.FunctionType) and "<" in value.__qualname__
        return 0 if is_lambda or torch.is_storage(value) else None


def checked(save: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(save)
    def check_and_save(obj: Any, *args: Any, **kwargs: Any) -> None:
        finder = _Finder()
        # The real save reports what cannot be pickled.
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            finder.dump(obj)
        for session, handles in finder.handles.items():
            session.ask(Check(handles))
        save(obj, *args, **kwargs)

    return check_and_save
