"""Builds a `DataLoader` that gives another's batches, from the indices of the other's sampler."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from .generators import set_state


def rebuilt(arguments: dict[str, Any], indices: Iterable[Any], seed: bytes) -> DataLoader[Any]:
    """`seed` is the state of the generator from which the original drew its processes' seed."""
    if not isinstance(arguments["dataset"], IterableDataset):
        role = "sampler" if arguments["batch_size"] is None else "batch_sampler"
        arguments = arguments | {role: indices, "drop_last": False}
    set_state(generator := torch.Generator(), seed)
    return DataLoader(generator=generator, **arguments)
