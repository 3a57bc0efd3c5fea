"""CPU offloading in Accelerate and diffusers, which moves the same weights for every call."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...transfer import downloads, origins, weight_cache
from ..patch import around


def _weights_of(module: nn.Module) -> Iterator[Tensor]:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return (tensor for tensor in tensors if not nn.parameter.is_lazy(tensor))


@around
def load_tensor(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return weight_cache.during(weight_cache.WeightsLoad(), partial(original, *args, **kwargs))


@around
def offload_module(original: Any, hook: Any, module: nn.Module) -> Any:
    for tensor in _weights_of(module):
        origins.mark_offloaded(tensor)
    return original(hook, module)


@around
def load_group(original: Any, group: Any) -> Any:
    load = weight_cache.WeightsLoad(holds_sources=True)
    return weight_cache.during(load, partial(original, group))


@around
def offload_group(original: Any, group: Any) -> Any:
    tensors = itertools.chain(*map(_weights_of, group.modules), group.parameters, group.buffers)
    return downloads.expecting(tensors, partial(original, group))
