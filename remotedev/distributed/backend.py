"""Offers `torch.distributed` the backend "remote". It imports nothing else until that is used."""

import importlib
from typing import Any

import torch

NAME = "remote"


def _create(*arguments: Any) -> Any:
    return importlib.import_module(f"{__package__}.process_group").RemoteGroup(*arguments)


def offer() -> None:
    if torch.distributed.is_available():
        torch.distributed.Backend.register_backend(NAME, _create, devices=["cpu"])
