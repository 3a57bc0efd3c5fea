"""What a script tells the runner: where its steps end, what they cost, and its numbers."""

import contextlib
import itertools
import os

import torch

import remotedev

_device = remotedev.RemoteDevice("cuda:0") if torch.cuda.is_available() else None
_steps, _devices, _earlier = [], set(), {}
_seeds = itertools.count(1)
_watching = contextlib.ExitStack()
_waits = _watching.enter_context(remotedev.waits())

torch.manual_seed(0)


def step(witness):
    """Call it at the same point of each step, with a model or a tensor that is on the device."""
    tensors = witness.parameters() if isinstance(witness, torch.nn.Module) else [witness]
    _devices.update(tensor.device.type for tensor in tensors)
    if _device:
        waits = _device.stats()["round_trips"]
        _device.synchronize()  # So that the step's bytes have all gone. It is not the step's wait.
        now = _device.stats()
        if _earlier:
            counts = now | {"round_trips": waits}
            _steps.append({name: count - _earlier[name] for name, count in counts.items()})
        _earlier.update(now)
    # A local run has one random stream where a GPU's has two. This keeps their draws the same.
    torch.manual_seed(next(_seeds))


def _on_cpu(value):
    if isinstance(value, dict):
        return {key: _on_cpu(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_on_cpu(each) for each in value]
    return torch.as_tensor(value).as_subclass(torch.Tensor).detach().cpu()


def results(**values):
    """Call it last, with tensors, arrays or numbers, in any lists and dicts."""
    _watching.close()
    print(_waits)
    report = {"values": _on_cpu(values), "steps": _steps, "devices": sorted(_devices)}
    torch.save(report, os.environ["PROGRAM_REPORT"])
