"""Pickles the fields of one command, so that what cannot cross fails that command alone."""

import copyreg
import io
import pickle
import pkgutil
from collections import ChainMap
from typing import Any

import torch


def _by_name(constant: Any) -> Any:
    return pkgutil.resolve_name, (str(constant).replace(".", ":"),)


# Pickle would guess their module, and take any that has imported torch.
REDUCERS: dict[type, Any] = dict.fromkeys((torch.memory_format, torch.qscheme), _by_name)


class _Pickler(pickle.Pickler):
    dispatch_table = ChainMap(REDUCERS, copyreg.dispatch_table)  # type: ignore[arg-type]  # noqa: RUF012


def dumps(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO(), 5).dump(value)
    return buffer.getvalue()
