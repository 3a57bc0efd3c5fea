"""Builds a `DataLoader` that gives another's batches, from the indices of the other's sampler."""

import traceback
from collections.abc import Iterable, Iterator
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


def next_batch(batches: Iterator[Any], has_processes: bool) -> Any:
    """Torch's error would hold them in a cycle, and collecting that takes 5 s for each process."""
    try:
        return next(batches)
    except Exception as error:
        if has_processes:
            traceback.clear_frames(error.__traceback__)
        del batches
        raise
