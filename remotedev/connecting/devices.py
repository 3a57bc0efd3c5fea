"""Finds the device that a spec names."""

import torch

from ..errors import ConnectError
from ..install.registration import register
from ..ops import settings
from ..tensors import targets
from ..tensors.targets import TYPE, Target
from ..wire.messages import ListDevices
from . import specs, workers


def target_of(spec: "str | torch.device") -> Target:
    if not isinstance(spec, (str, torch.device)):
        raise TypeError(f'a device spec is a string like "worker1/cuda:0", not {spec!r}')
    if isinstance(spec, torch.device) or spec.strip().startswith(f"{TYPE}:"):
        return targets.resolve(str(spec).strip())
    parsed = specs.parse(spec)
    session = workers.session_for(parsed)
    facts = session.facts
    if parsed.device not in facts.devices:
        facts.devices = session.ask(ListDevices())
    if parsed.device not in facts.devices:
        raise ConnectError(
            f"worker {session.name!r} has no device {parsed.device}. It has: "
            f"{', '.join(facts.devices)}. Choose one of those, or check its torch "
            f"({facts.torch}), its driver and CUDA_VISIBLE_DEVICES."
        )
    register()
    target = targets.target_for(session, torch.device(parsed.device))
    settings.introduce(session)
    return target
