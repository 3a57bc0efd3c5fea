"""Reads device specs as people type them."""

import re
from typing import NamedTuple

from ..links import ssh

AUTO = "cuda:auto"
_FORMS = '"worker1/cuda:0", "worker1" (its CPU), "rank:1/cuda:0" or "ssh://user@host/cuda:0"'
_DEVICE = re.compile(r"([a-z_]+?)\s*(?::?\s*(\d+))?", re.ASCII)
_NAME = re.compile(r"[^\s/]+")


class Spec(NamedTuple):
    worker: str  # A name, "rank:N", or the name that an ssh address goes by.
    device: str
    names_device: bool
    address: ssh.SshAddress | None = None
    url: str = ""


def check_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a worker's name is a string, not {type(name).__name__}")
    if not _NAME.fullmatch(name.strip()) or re.fullmatch(r"(rank|remote):\d+", name.strip()):
        raise ValueError(
            f'{name!r} cannot name a worker. Use a word with no spaces or slashes, like "worker1".'
        )
    return name.strip()


def split(text: str) -> list[str]:
    """At commas, except those of a value in a URL, as in `?env.CUDA_VISIBLE_DEVICES=0,1`."""
    found: list[str] = []
    for part in text.split(","):
        is_spec = "://" in part or re.fullmatch(r"[^=&]+/\w+(:\d+|:auto)?", part.strip())
        if found and "?" in found[-1] and not is_spec:
            found[-1] += f",{part}"
        else:
            found.append(part)
    return found


def parse(text: str) -> Spec:
    if text.strip().lower().startswith("ssh://"):
        address = ssh.parse(text.strip())
        return Spec(
            address.name, _device(address.device, text), bool(address.device), address, text.strip()
        )
    worker, _, device = (part.strip() for part in text.partition("/"))
    if rank := re.fullmatch(r"rank\s*:\s*(\d+)", worker, re.IGNORECASE):
        worker = f"rank:{int(rank[1])}"
    if not _NAME.fullmatch(worker) or "://" in text:
        raise ValueError(f"{text!r} is not a remote device. Write one like {_FORMS}.")
    return Spec(worker, _device(device, text), bool(device))


def _device(text: str, spec: str) -> str:
    if "".join(text.lower().split()) == AUTO:
        return AUTO
    match = _DEVICE.fullmatch(text.lower() or "cpu")
    if not match:
        raise ValueError(f"{text!r}, in {spec!r}, is not a device. Write a spec like {_FORMS}.")
    kind, index = match[1], int(match[2] or 0)
    return "cpu" if (kind, index) == ("cpu", 0) else f"{kind}:{index}"
