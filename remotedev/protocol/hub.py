"""What both ends know of the Hugging Face Hub: where its files lie on a machine."""

import os
from pathlib import Path

import torch

from ..wire.frames import Buffer
from .tensors import from_bytes, to_bytes


def cache_folder() -> Path:
    """As `huggingface_hub` chooses it. Neither end needs to have that installed."""
    get = os.environ.get
    home = get("HF_HOME") or f"{get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = get("HF_HUB_CACHE") or get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(folder)))


def read_range(path: Path, offset: int, nbytes: int) -> bytearray:
    data = bytearray(nbytes)
    with open(path, "rb") as file:
        file.seek(offset)
        if file.readinto(data) != nbytes:
            raise OSError(f"{path} is cut short")
    return data


def converted(data: Buffer, stored: torch.dtype, dtype: torch.dtype) -> Buffer:
    if stored is dtype:
        return data
    return to_bytes(from_bytes(data, stored, [len(data) // stored.itemsize]), dtype)
