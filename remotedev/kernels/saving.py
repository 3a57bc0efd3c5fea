"""`torch.save` empties its file first, so an error must be found before that."""

import contextlib
import functools
import pickle
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ..native.base import TYPE
from ..protocol.tensors import HANDLE_MASK, dense_parts, is_wrapper
from ..session.leases import live
from ..session.session import Session
from ..tensors.storage import bytes_layout, handles_of, session_of, tensor_over
from ..wire.messages import Check
from . import progress, transfers


def _bytes_of(storage: Any) -> torch.Tensor:
    target = live[storage.data_ptr() & HANDLE_MASK].owner
    return tensor_over(target, storage, 0, bytes_layout(storage.nbytes()))


class _Nowhere:
    def write(self, _: Any) -> None:
        """Only what the pickler meets matters."""


class _Finder(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(_Nowhere(), 5)
        self.handles: defaultdict[Session, list[int]] = defaultdict(list)
        self.storages: dict[int, torch.Tensor] = {}  # Each as the bytes that will be saved.

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not is_wrapper(value):
            if session := session_of(value):
                self.handles[session] += handles_of(value)
                for part in dense_parts(value):
                    whole = part.untyped_storage()
                    self.storages[whole.data_ptr()] = _bytes_of(whole)
            return 0
        # Another `pickle_module` may take a lambda, which would stop this one.
        is_lambda = isinstance(value, types.FunctionType) and "<" in value.__qualname__
        return 0 if is_lambda or torch.is_storage(value) else None


def storage_to_cpu(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def cpu(storage: Any) -> Any:
        if storage.device.type != TYPE.name:
            return original(storage)
        return _bytes_of(storage).cpu().untyped_storage()

    return cpu


def checked(save: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(save)
    def check_and_save(obj: Any, *args: Any, **kwargs: Any) -> None:
        finder = _Finder()
        # The real save reports what cannot be pickled.
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            finder.dump(obj)
        for session, handles in finder.handles.items():
            session.ask(Check(handles))
        storages = finder.storages.values()
        action = functools.partial(save, obj, *args, **kwargs)
        transfers.expecting(
            storages, lambda: progress.transfer(lambda: sum(map(len, storages)), action)
        )

    return check_and_save
