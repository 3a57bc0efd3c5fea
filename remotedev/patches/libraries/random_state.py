"""The device's random state, as one more file in a library's checkpoint."""

from pathlib import Path

import torch

from ...runtime.device_module import random

_FILE = "remote_rng_state{}.pth"


def save(folder: str, device: torch.device, rank: int = 0) -> None:
    torch.save(random.get_rng_state(device), Path(folder, _FILE.format(rank or "")))


def load(folder: str, device: torch.device, rank: int = 0) -> None:
    if (file := Path(folder, _FILE.format(rank or ""))).exists():
        random.set_rng_state(torch.load(file), device)
