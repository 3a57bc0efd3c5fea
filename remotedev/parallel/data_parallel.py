"""`DataParallel`: splits each batch over several remote devices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..connecting.devices import target_of
from ..protocol.internals import tree_map
from ..proxies.modules import RemoteModule
from ..tensors import targets
from ..wire.messages import SplitRandom
from .direct import group_for
from .replicas import Copying, replicate

_SHARED_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


class DataParallel(nn.Module):
    """Moves `module` to the first device, and runs a slice of each batch on every device.

    Tensor arguments are split along their first dimension, and results are joined on the first
    device. Parameters, buffers and `state_dict()` are the wrapped module's own. With `direct`,
    weights and gradients go between the workers, over ports that this opens.
    """

    module: nn.Module
    devices: list[torch.device]
    direct = False

    def __init__(self, module: nn.Module, devices: Sequence[Any], *, direct: bool = False) -> None:
        super().__init__()
        if isinstance(devices, (str, torch.device)) or not devices:
            raise ValueError(f"DataParallel needs a list of remote devices, not {devices!r}")
        if any(isinstance(part, RemoteModule) for part in module.modules()):
            raise TypeError(
                "DataParallel takes a plain module: a RemoteModule is tied to one worker"
            )
        placed = [target_of(device).local for device in devices]
        module.to(placed[0])
        # Sharing the tables, rather than holding a child, keeps "module." out of every name.
        vars(self).update({name: vars(module)[name] for name in _SHARED_TABLES})
        vars(self).update(module=module, devices=placed, direct=direct, training=module.training)
        if direct:
            group_for(placed)  # Workers that cannot meet should say so here.

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        count = self._shard_count((args, kwargs))
        named = dict((*self.module.named_parameters(), *self.module.named_buffers()))
        # Every copy is queued before any work, so that no worker waits for another's arithmetic.
        # Backward takes the same steps in reverse, so the same holds there.
        shards = [tree_map(self._shard(index, count), (args, kwargs)) for index in range(count)]
        weights, others = list(named.values()), self.devices[1:count]
        replicas: list[Any] = [()] * len(others)
        if weights and others and self.direct:
            replicas = replicate(group_for(self.devices), weights)[: len(others)]
        elif weights:
            replicas = [replicate(Copying(self.devices[0], each), weights)[0] for each in others]
        for replica_number, target in enumerate(map(targets.resolve, others), 1):
            # One seed gives every device the same stream, and so the same dropout masks.
            target.session.submit(SplitRandom(str(target.device), replica_number))
        outputs = [self.module(*shards[0][0], **shards[0][1])]
        for replica, shard in zip(replicas, shards[1:], strict=True):
            own = dict(zip(named, replica, strict=True))
            outputs.append(torch.func.functional_call(self.module, own, *shard))
        return tree_map(self._join, *outputs)

    def _shard_count(self, arguments: Any) -> int:
        sizes: set[int] = set()
        tree_map(
            lambda x: sizes.add(len(x)) if isinstance(x, Tensor) and x.dim() else None, arguments
        )
        if len(sizes - {1}) > 1 or not sizes:
            raise ValueError(
                "DataParallel splits every tensor argument along its first dimension, so they "
                f"need one batch size, and got {sorted(sizes) or 'no tensors'}. Give a tensor that "
                "all samples share a first dimension of 1, or make it a buffer."
            )
        return max(1, min(max(sizes - {1}, default=1), len(self.devices)))

    def _shard(self, index: int, count: int) -> Callable[[Any], Any]:
        def take(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.dim() and len(value) != 1:
                value = value.tensor_split(count)[index]
            return value.to(self.devices[index])

        return take

    def _join(self, *parts: Any) -> Any:
        if not isinstance(parts[0], Tensor):
            if len(parts) == 1 or all(part is parts[0] or part == parts[0] for part in parts):
                return parts[0]
            raise TypeError(
                f"DataParallel cannot join results of type {type(parts[0]).__name__} that differ "
                "between devices. Return tensors with a batch dimension."
            )
        if not parts[0].dim():
            raise ValueError(
                "DataParallel cannot tell whether a scalar result is a sum or a mean over the "
                "batch. Return one value per sample, and reduce it outside the module."
            )
        return torch.cat([part.to(self.devices[0]) for part in parts])

    def train(self, mode: bool = True) -> "DataParallel":
        self.module.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)
