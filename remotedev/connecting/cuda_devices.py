"""`as_cuda`: numbers remote devices as "cuda:0", "cuda:1" and so on."""

import os
import re
from collections.abc import Sequence
from typing import Any

import torch

from .. import launching
from ..cuda_mode import environment
from ..cuda_mode import module as cuda_module
from ..errors import ConnectError, RemoteError
from ..launching import DATA_PLAN
from ..links.rpc import link as rpc
from ..registration import check_room, register
from ..session.session import Session
from ..tensors import targets
from ..triton import presence
from ..wire.messages import SetVariables
from . import children, specs, workers
from .devices import require_device, target_on
from .options import WorkerOptions, options_for

# Scripts set these before they first use the GPU, which is on the worker.
_FORWARDED = re.compile(r"CUBLAS_\w+|CUDNN_\w+|NCCL_\w+|PYTORCH_(CUDA_)?ALLOC_CONF")


class _CudaDevices(targets.CudaDeviceMap):
    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan
        self._all = [(name, torch.device(device)) for name, device in plan["devices"]]
        self._visible: list[tuple[str, torch.device]] = []

    def devices(self) -> list[tuple[str, torch.device]]:
        if not targets.table:  # As with CUDA, the variable counts until the first use.
            self._visible = [self._all[index] for index in _visible_indices(len(self._all))]
        return self._visible

    def open(self, index: int) -> None:
        name, device = self.devices()[index]
        options = WorkerOptions(**self.plan["workers"][name])
        if workers.options_of(name) or options.is_rpc:
            session = workers.session_for(specs.parse(name))
        else:
            session = workers.session_with(name, options)
        variables = {
            k: v for k, v in os.environ.items() if _FORWARDED.fullmatch(k) and k not in options.env
        }
        session.submit(SetVariables(variables))
        target_on(session, str(device))


def _visible_indices(count: int) -> list[int]:
    """CUDA's rule: the list ends at its first entry that names no device."""
    indices: list[int] = []
    for word in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(","):
        if word.strip().startswith(("GPU-", "MIG-")):
            raise RemoteError(
                f"CUDA_VISIBLE_DEVICES counts the remote devices from 0, so it cannot hold {word}. "
                "Give that to the worker, with --env or ?env.CUDA_VISIBLE_DEVICES="
            )
        if not word.strip().isdecimal() or int(word) >= count or int(word) in indices:
            break
        indices.append(int(word))
    return indices


def use(specs: Sequence[str]) -> None:
    if not (children.is_rerunning_script() and isinstance(targets.cuda_map, _CudaDevices)):
        _map_devices(list(specs), {}, {"forks": False})


def follow_plan() -> None:
    """In a Python that `remotedev run` started, or a child of one."""
    plan = launching.inherited()
    if "specs" in plan:
        _map_devices(plan["specs"], plan["options"], {"forks": True, DATA_PLAN: plan[DATA_PLAN]})
    elif not isinstance(targets.cuda_map, _CudaDevices):
        _install(plan)
        environment.keep_plan()


def _map_devices(texts: list[str], options: dict[str, Any], habits: dict[str, Any]) -> None:
    """`habits` go into the plan that children inherit."""
    if not texts or not all(isinstance(text, str) for text in texts):
        raise TypeError('as_cuda takes one or more specs, such as as_cuda("ssh://gpubox")')
    parsed = [specs.parse(each) for text in texts for each in specs.split(text)]
    check_room(as_cuda=True)
    if not os.environ.get(launching.CUDA_PLAN):
        os.environ[launching.CUDA_PLAN] = "{}"  # Workers that start here see every GPU.
    try:
        sessions = [_session_for(spec, options) for spec in parsed]
        devices = [
            [session.name, device]
            for spec, session in zip(parsed, sessions, strict=True)
            for device in _devices_of(spec, session)
        ]
    finally:
        if os.environ[launching.CUDA_PLAN] == "{}":
            del os.environ[launching.CUDA_PLAN]
    if repeated := [each for each in devices if devices.count(each) > 1]:
        raise ValueError(
            f"{'/'.join(repeated[0])} is listed twice. For two devices on one CPU, "
            "give each a worker of its own, as in a/cpu,b/cpu."
        )
    if isinstance(earlier := targets.cuda_map, _CudaDevices):
        if earlier.plan["devices"] != devices:
            raise RemoteError(
                f'"cuda" already means {", ".join(map("/".join, earlier.plan["devices"]))}, for '
                "the rest of this process. Start a fresh process or kernel to change that."
            )
        return
    # A child starts a worker of its own, since a kept one has this process for its client.
    started = {each.name: vars(workers.options_of(each.name)) | {"keep": 0} for each in sessions}
    plan = {"devices": devices, "workers": started, "cuda": sessions[0].facts.cuda} | habits
    plan["triton"] = next((each.facts.triton for each in sessions if each.facts.triton), "")
    _install(plan)
    launching.export_plan(plan)
    environment.keep_plan()


def _session_for(spec: specs.Spec, options: dict[str, Any]) -> Session:
    name, earlier = spec.worker, workers.options_of(spec.worker)
    if name in rpc.peers() or name.startswith("rank:") or (earlier and spec.address):
        return workers.session_for(spec)
    return workers.session_with(name, earlier or options_for(spec, options))


def _devices_of(spec: specs.Spec, session: Session) -> list[str]:
    if spec.names_device:
        return [require_device(session, spec.device)]
    if gpus := [device for device in session.facts.devices if device != "cpu"]:
        return gpus
    raise ConnectError(
        f"worker {session.name!r} has no GPU. Check its torch ({session.facts.torch}) and its "
        "driver, or add /cpu to its spec to have its CPU stand in for one."
    )


def _install(plan: dict[str, Any]) -> None:
    register(as_cuda=True)
    targets.cuda_map = _CudaDevices(plan)
    targets.announce_devices()
    cuda_module.version = plan["cuda"] or None
    presence.offer(plan["triton"], workers.open_sessions) if plan["triton"] else presence.hide()
    if plan["forks"]:
        children.fork_by_default()
