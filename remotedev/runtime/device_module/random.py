"""Each device's own stream of random numbers."""

import sys
from typing import Any

import torch

from ...native.choice import require_compiled_core
from ...tensors import targets
from ...wire.messages import KeepRandom, SeedAll
from .. import services
from .devices import is_available

__all__ = """get_rng_state get_rng_state_all initial_seed manual_seed manual_seed_all seed seed_all
    set_rng_state set_rng_state_all""".split()


def default_generators() -> tuple[torch.Generator, ...]:
    core = require_compiled_core("torch.remote.default_generators")
    return tuple(map(core.default_generator, range(targets.count())))


def initial_seed(device: Any = None) -> int:
    return services.get_random(targets.resolve(device).index, 0, "seed") % 2**64


def manual_seed(seed: int) -> None:
    if is_available():
        services.set_random(targets.index_of(), 0, "seed", int(seed))


def manual_seed_all(seed: int) -> None:
    targets.seeds.clear()
    targets.seeds[None] = int(seed)
    for session in targets.open_sessions():
        session.submit(SeedAll(int(seed)))


def seed() -> None:
    manual_seed(torch.Generator().seed())


def seed_all() -> None:
    manual_seed_all(torch.Generator().seed())


class _KeptState:
    """A state that stays on the worker, for callers that only hand it back."""

    def __init__(self, target: targets.Target) -> None:
        self._target, self._handle = target, target.session.new_handle(self)
        self.submit(restores=False)

    def submit(self, *, restores: bool) -> None:
        self._target.session.submit(KeepRandom(str(self._target.device), self._handle, restores))


def _only_hands_back(caller: Any) -> bool:
    """Checkpointing would otherwise wait twice for each layer."""
    while caller.f_code.co_name in ("<listcomp>", "get_device_states"):
        caller = caller.f_back
    return caller.f_globals.get("__name__") in ("torch.random", "torch.utils.checkpoint")


def get_rng_state(device: Any = None) -> Any:
    target = targets.resolve(device)
    if _only_hands_back(sys._getframe(1)):
        return _KeptState(target)
    return services.get_random_state(target.index, 0)


def set_rng_state(new_state: Any, device: Any = None) -> None:
    if isinstance(new_state, _KeptState):
        return new_state.submit(restores=True)
    target = targets.resolve(device)
    if not isinstance(new_state, torch.Tensor) or new_state.dtype != torch.uint8:
        raise TypeError("an RNG state must be a torch.ByteTensor")
    services.set_random_state(target.index, 0, new_state.tolist())


def get_rng_state_all() -> list[torch.Tensor]:
    return list(map(get_rng_state, range(targets.count())))


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
