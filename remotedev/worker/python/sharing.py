"""Keeps a client off the random generators and the settings of the process while a job has them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ...protocol import internals
from ...protocol.settings import Follower
from .. import jobs

_DTYPE = "default dtype"
_WAIT = "Wait for the job, cancel it, or use another worker."
_SEEDERS = (torch, "set_rng_state"), (torch.cuda, "manual_seed"), (torch.cuda, "manual_seed_all")
_SWITCHES = "dropout_p", "dropout", "train", "training"
_COPIES = {"copy_", "_to_copy", "clone", "_local_scalar_dense", "set_", "lift_fresh", "empty"}


def refusal_to_draw(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} would change the random numbers of a running job, which has the worker's default "
        f"generators. {_WAIT} Or use a generator of your own."
    )


class Settings(Follower):
    """The client's changes take their turn after the jobs that it has submitted."""

    def __init__(self) -> None:
        self.wanted: dict[str, Any] = {}
        super().__init__()

    def follow(self, changed: dict[str, Any]) -> None:
        self.wanted = changed
        jobs.in_turn(partial(super().follow, changed))

    def restore(self) -> None:
        if not jobs.unfinished:
            super().restore()

    def restore_after_job(self) -> None:
        super().restore()

    @property
    def dtype(self) -> torch.dtype:
        return self.wanted.get(_DTYPE) or self._own[_DTYPE]  # type: ignore[no-any-return]

    def postponed(self) -> list[str]:
        ours, theirs = self.wanted, self._changed
        return [n for n in ours | theirs if n != _DTYPE and ours.get(n) != theirs.get(n)]


def _draws(op: Any, given: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags or given.get("generator") is not None:
        return False
    # Attention, dropout and recurrent layers have the tag whether or not they drop anything.
    return all(given.get(name) not in (0, False) for name in _SWITCHES)


class _Guard(internals.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import it, which takes seconds.

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (jobs.unfinished and hasattr(op, "tags")):
            return op(*args, **kwargs)
        defaults = {each.name: each.default_value for each in op._schema.arguments}
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        if _draws(op, given):
            raise refusal_to_draw(str(op))
        only_copies = op.is_view or op.overloadpacket.__name__ in _COPIES
        if (names := self._settings.postponed()) and not only_copies:
            raise RuntimeError(
                f"a running job was submitted with another setting of: {', '.join(names)}. "
                f"A worker has only one. Use the same. {_WAIT}"
            )
        result, theirs = op(*args, **kwargs), torch.get_default_dtype()
        if theirs == self._settings.dtype or getattr(result, "dtype", None) != theirs:
            return result
        values = internals.tree_leaves(given)
        if any(each is theirs or getattr(each, "dtype", None) is theirs for each in values):
            return result
        if "dtype" in given and not any(map(torch.is_tensor, values)):
            return op(*args, **kwargs | {"dtype": self._settings.dtype})
        raise refusal_of_dtype(self._settings)


def refusal_of_dtype(settings: Settings) -> RuntimeError:
    return RuntimeError(
        f"this depends on the default dtype, which is {settings.dtype} for you, but "
        f"{torch.get_default_dtype()} for a running job. Convert the inputs, or set the same "
        f"default. {_WAIT}"
    )


@contextlib.contextmanager
def guarding(settings: Settings) -> Iterator[None]:
    """Makes this thread raise where it would disturb a job, or be misled by one."""
    thread = threading.get_ident()

    def seed(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if jobs.unfinished and threading.get_ident() == thread:
            raise refusal_to_draw("seeding inside a call")
        return real(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for owner, name in _SEEDERS:  # `torch.manual_seed` starts with the last of these.
            stack.callback(setattr, owner, name, real := getattr(owner, name))
            setattr(owner, name, partial(seed, real))
        stack.enter_context(_Guard(settings))
        yield
