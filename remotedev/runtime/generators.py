"""How a remote generator is pickled."""

from typing import Any

import torch

from .. import internals
from ..native.base import is_remote
from ..tensors import targets


class _Restorable(internals.NativeGenerator):  # type: ignore[misc]
    def __setstate__(self, state: torch.Tensor) -> None:
        self.set_state(state)

    def __reduce__(self) -> Any:
        return reduce_generator(self)


def RemoteGenerator(device: torch.device) -> Any:
    """A generator that takes its saved state in our form, which is the same with either core."""
    is_compiled = torch.Generator is internals.NativeGenerator
    return _Restorable(device) if is_compiled else torch.Generator(device)


RemoteGenerator.__module__ = "remotedev.backend.generators"  # Saved files name it so.


def reduce_generator(generator: torch.Generator) -> Any:
    device = generator.device
    # A GPU's generator that says "cuda" opens without remotedev.
    if not is_remote(device) or device.type == targets.resolve(device).device.type:
        return internals.NativeGenerator.__reduce__(generator)
    return RemoteGenerator, (generator.device,), generator.get_state()
