"""Lends a call the client's place in the global streams of `random` and `numpy.random`."""

import contextlib
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

from ...protocol.generators import global_generator, set_state, state_of


@contextlib.contextmanager
def following(states: dict[str, Any], advanced: dict[str, Any]) -> Iterator[None]:
    """Puts the new state of each stream that the block drew from into `advanced`."""
    lent = []
    for name, state in states.items():
        with contextlib.suppress(ImportError, ValueError):  # No NumPy, or another algorithm.
            generator = global_generator(name)
            own = state_of(generator)
            set_state(generator, pickle.loads(state))
            lent.append((name, generator, own, pickle.dumps(state_of(generator))))
    try:
        yield
    finally:
        for name, generator, own, before in lent:
            after = pickle.dumps(state := state_of(generator))
            if after == before:
                set_state(generator, own)
            else:
                advanced[name] = state
                # Other code here obeys a seed that the call set, but repeats no draw of the client.
                generator.seed(zlib.crc32(after))
