"""Finds the device that a spec names."""

import json
import os
import re

import torch

from ..errors import ConnectError, RemoteError
from ..ops import settings
from ..registration import register
from ..session.session import Session
from ..tensors import targets
from ..tensors.targets import TYPE, Target
from ..wire.keeping import ChooseGpu
from ..wire.messages import ListDevices
from . import children, specs, workers

_CHOICES = "REMOTEDEV_AUTO"


def _choices() -> dict[str, str]:
    """What "cuda:auto" has meant on each worker. A child can then name it without logging in."""
    return dict(json.loads(os.environ.get(_CHOICES) or "{}"))


def _is_numbered(spec: "str | torch.device") -> bool:
    pattern = rf"(remote|{TYPE.name}):\d*"
    return isinstance(spec, torch.device) or bool(re.fullmatch(pattern, spec.strip()))


def postponed_index(spec: "str | torch.device") -> int | None:
    """At the top of a script that a child runs again, naming a device starts no worker."""
    if not (children.is_rerunning_script() and isinstance(spec, (str, torch.device))):
        return None
    if _is_numbered(spec):
        text = str(spec).strip()
        index = targets.index_of(text) if text.startswith(TYPE.name) else None
    else:
        parsed = specs.parse(str(spec))
        if parsed.device == specs.AUTO:
            if parsed.worker not in _choices():
                return None
            parsed = parsed._replace(device=_choices()[parsed.worker])
        identity = parsed.worker, torch.device(parsed.device)
        is_known = identity in targets.promised().values() or workers.is_postponed(parsed.worker)
        if not (is_known or parsed.address):
            return None
        register()
        index = targets.promise(
            identity, lambda: target_on(workers.session_for(parsed), parsed.device)
        )
    return None if index in targets.table else index


def target_of(spec: "str | torch.device") -> Target:
    if not isinstance(spec, (str, torch.device)):
        raise TypeError(f'a device spec is a string like "worker1/cuda:0", not {spec!r}')
    if _is_numbered(spec):
        if TYPE.is_cuda and str(spec).strip().startswith("remote"):
            raise RemoteError(
                f'a process has one device type, and this one\'s is "cuda", so there is no {spec}. '
                'Write "cuda:N", or run the script with plain python.'
            )
        return targets.resolve(str(spec).strip())
    parsed = specs.parse(str(spec))
    for index, (name, device) in enumerate(targets.cuda_map.devices()):
        if (name, str(device)) == (parsed.worker, parsed.device):
            targets.resolve(index)  # A child process has yet to start that worker.
    return target_on(workers.session_for(parsed), parsed.device)


def require_device(session: Session, device: str) -> str:
    """Returns the worker's own name for it."""
    facts = session.facts
    if device == specs.AUTO:
        device = session.ask(ChooseGpu())
        os.environ[_CHOICES] = json.dumps(_choices() | {session.name: device})
    if device not in facts.devices:
        facts.devices = session.ask(ListDevices())
    if device not in facts.devices:
        raise ConnectError(
            f"worker {session.name!r} has no device {device}. It has: "
            f"{', '.join(facts.devices)}. Choose one of those, or check its torch "
            f"({facts.torch}), its driver and CUDA_VISIBLE_DEVICES."
        )
    return device


def target_on(session: Session, device: str) -> Target:
    device = require_device(session, device)
    register()
    target = targets.target_for(session, torch.device(device))
    settings.introduce(session)
    return target
