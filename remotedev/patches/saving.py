"""`torch.save`: a download may fail at any moment, so the earlier file stays until the end."""

import functools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..native.base import TYPE
from ..protocol.tensors import HANDLE_MASK
from ..session.handles import live
from ..session.interrupts import uninterrupted
from ..tensors.storage import bytes_meta, tensor_over
from ..transfer import downloads, progress


class _ThreadState(threading.local):
    storages: dict[int, torch.Tensor] | None = None  # The remote ones that are being saved.


_thread = _ThreadState()


def _bytes_of(storage: Any) -> torch.Tensor:
    target = live[storage.data_ptr() & HANDLE_MASK].owner
    return tensor_over(target, storage, 0, bytes_meta(storage.nbytes()))


def storage_to_cpu(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def cpu(storage: Any) -> Any:
        if storage.device.type != TYPE.name:
            return original(storage)
        return _bytes_of(storage).cpu().untyped_storage()

    return cpu


def note_storages(location_tag: Callable[[Any], str]) -> Callable[[Any], str]:
    """Torch tags every storage before it writes the first."""

    @functools.wraps(location_tag)
    def tag(storage: Any) -> str:
        is_remote = storage.device.type == TYPE.name and storage.data_ptr() & HANDLE_MASK in live
        if is_remote and _thread.storages is not None:
            _thread.storages[storage.data_ptr()] = _bytes_of(storage)
        return location_tag(storage)

    return tag


def atomically(save: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(save)
    def save_atomically(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        def write(file: Any) -> None:
            _reading_ahead(functools.partial(save, obj, file, *args, **kwargs))

        if isinstance(f, (str, os.PathLike)):
            return _replace(os.fsdecode(f), write)
        return write(f)

    return save_atomically


def _reading_ahead(save: Callable[[], None]) -> None:
    storages: dict[int, torch.Tensor] = {}
    outer, tensors = _thread.storages, storages.values()
    try:
        _thread.storages = storages
        downloads.expecting(
            tensors, lambda: progress.transfer(lambda: sum(map(len, tensors)), save)
        )
    finally:
        _thread.storages = outer


def _replace(name: str, write: Callable[[str], None]) -> None:
    path = os.path.realpath(name)
    exists, folder = os.path.exists(name), os.path.dirname(path)
    can_rename = os.access(folder, os.W_OK | os.X_OK) and os.path.isdir(folder)
    is_usable = os.path.isfile(path) and os.access(path, os.W_OK) if exists else can_rename
    if not is_usable or not os.path.basename(name):  # A pipe, say, or an error of torch's own.
        return write(name)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder if can_rename else None) as own:
        draft = os.path.join(own, os.path.basename(name))  # Torch writes this name into the file.
        write(draft)
        uninterrupted(_move, draft, path, exists, can_rename)


def _move(draft: str, path: str, exists: bool, can_rename: bool) -> None:
    if exists:
        old, new = os.stat(path), os.stat(draft)
        shutil.copymode(path, draft)
        # A rename would part it from its other names or its owner.
        can_rename &= (old.st_nlink, old.st_uid, old.st_gid) == (1, new.st_uid, new.st_gid)
    (shutil.move if can_rename else shutil.copyfile)(draft, path)
