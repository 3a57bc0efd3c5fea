"""A row of a table of patches, and how rows are applied."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from ..protocol.internals import OLDEST_TORCH, torch_version
from . import rebinding

Replace = Callable[[Any], Any]  # Takes the original, and returns its replacement.


class Patch(NamedTuple):
    targets: str  # Each is "module:attribute". It is replaced once the module has been imported.
    reason: str
    replace: Replace
    since: tuple[int, int] = OLDEST_TORCH  # The first version of torch that has it.
    applies: Callable[[], bool] = lambda: True
    may_add: bool = False  # Whether it is also set where the original is missing.

    def places(self) -> Iterator[tuple[str, str]]:
        """The module and the dotted name of each target that this version of torch has."""
        for target in self.targets.split() if torch_version() >= self.since else ():
            yield target.partition(":")[::2]


def around(wrapper: Callable[..., Any]) -> Replace:
    """For a function that gets the original first. Dynamo and TorchScript want plain functions."""

    def replace(original: Any) -> Any:
        @wraps(original)
        def replaced(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return replaced

    return replace


def constant(value: Any) -> Replace:
    return lambda _: value


def apply(patches: Iterable[Patch]) -> None:
    by_module = defaultdict(list)
    for patch in patches:
        for module, path in patch.places() if patch.applies() else ():
            by_module[module].append((path, patch))
    for module, rows in by_module.items():
        wrapt.register_post_import_hook(partial(_apply_to, rows), module)


def _apply_to(rows: list[tuple[str, Patch]], module: ModuleType) -> None:
    if module.__name__.startswith("torch.backends."):  # These stand in front of the real module.
        module = getattr(module, "m", module)
    changes = {}
    for path, patch in rows:
        parents, _, name = path.rpartition(".")
        try:
            owner = attrgetter(parents)(module) if parents else module
            original = getattr(owner, name, None) if patch.may_add else getattr(owner, name)
        except AttributeError:
            continue  # What a library no longer has needs no patch. A test says when that happens.
        if parents:
            setattr(owner, name, patch.replace(original))
        else:
            changes[name] = patch.replace(original)
    rebinding.rebind(module, changes)
