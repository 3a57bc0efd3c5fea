"""Records ops instead of running them, and replays them: as a CUDA graph, or else one by one.

A capture holds all that it touches under handles of its own, as the client may free its ones.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...protocol.tensors import HANDLE_MASK, HANDLE_STEP, TensorMeta
from ...wire.messages import Command, Op
from ..failures import Effects
from ..runner import Runner
from ..store import Opaque, Store

_next_own_handle = itertools.count(-HANDLE_STEP, -HANDLE_STEP).__next__
_pools: defaultdict[int, Any] = defaultdict(lambda: torch.cuda.graph_pool_handle())


def _drop(table: dict[int, Any], handles: list[int]) -> None:
    for handle in handles:
        table.pop(handle, None)


class Capture:
    def __init__(self, store: Store, device: torch.device, pool: int | None) -> None:
        self._store, self._device, self._pool = store, device, pool
        self._steps: list[tuple[Runner, Op] | Callable[[], Any]] = []
        self._own: dict[int, int] = {}  # By the client's handle.
        self._made: dict[
            int, TensorMeta
        ] = {}  # Likewise: what the client still has of those it made.
        self._outer: dict[int, Any] = {}  # Likewise: the entries that outlive a replay.
        self._written: set[int] = set()
        self._generators: list[torch.Generator] = []  # A CUDA graph must be told of each.
        self._homes: dict[int, tuple[int, Any]] = {}  # Where each result goes, by our handle.
        self._graph: Any = None
        self._held: list[int] = []
        weakref.finalize(self, _drop, store.table, self._held)

    def _adopt(self, handle: int) -> int:
        self._held.append(own := _next_own_handle())
        self._own[handle] = own
        return own

    def _hold(self, handle: int) -> int:
        """For a generator or a random state, which a step of ours may be the one to make."""
        if handle not in self._own:
            table = self._store.table
            table[self._adopt(handle)] = held = table.get(handle)
            if isinstance(held, torch.Generator):
                self._generators.append(held)
        return self._own[handle]

    def add(self, runner: Runner, command: Op) -> None:
        values, table = list(command), self._store.table
        for position, _, is_written in runner.tensors:
            handle = command[position] & HANDLE_MASK
            if handle not in self._own:
                table[self._adopt(handle)] = self._outer[handle] = self._store.entry(handle)
            if is_written:
                self._written.add(handle)
            values[position] += self._own[handle] - handle
        for position in runner.objects:
            values[position] = self._hold(command[position])
        for _, position, meta, _ in runner.outputs:
            values[position] = self._adopt(command[position])
            self._made[command[position]] = meta
            self._store.reserved[command[position]] = meta, runner.device
        self._steps.append((runner, tuple(values)))

    def add_command(
        self, handler: Callable[[Any], None], command: Command, handles: tuple[str, ...]
    ) -> None:
        own = {name: self._hold(h) for name in handles if (h := getattr(command, name))}
        self._steps.append(partial(handler, replace(command, **own)))  # type: ignore[type-var]

    def free(self, handle: int) -> None:
        if self._made.pop(handle, None):
            self._steps.append(partial(self._store.table.pop, self._own[handle]))

    def finish(self) -> None:
        store, own = self._store, self._own
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            graph = torch.cuda.CUDAGraph()
            for generator in self._generators:
                graph.register_generator_state(generator)
            pool = None if self._pool is None else _pools[self._pool]
            with torch.cuda.graph(graph, pool, torch.cuda.Stream(), "thread_local"):
                self._run_steps()
            self._graph, self._steps = graph, []
            for handle in self._made:
                store.table[handle] = store.table[own[handle]]
                del store.reserved[handle]
        self._outer |= {handle: store.entry(handle) for handle in self._made}
        self._homes = {own[handle]: (handle, self._outer[handle]) for handle in self._made}

    def _living(self) -> Iterator[int]:
        return (h for h, entry in self._outer.items() if self._store.table.get(h) is entry)

    def effects(self) -> Effects:
        living = list(self._living())
        made = [handle for handle in living if handle in self._made]
        written = [handle for handle in living if handle in self._written]
        reads = [handle for handle in living if handle not in self._made]
        return Effects(reads, written + made, made, [], self._device)

    def replay(self) -> None:
        if self._graph:
            self._graph.replay()
        else:
            self._run_steps()

    def _run_steps(self) -> None:
        for step in self._steps:
            if callable(step):
                step()
                continue
            runner, command = step
            runner.run(command)
            for _, position, _, _ in runner.outputs:
                if command[position] in self._homes:
                    self._bring_home(command[position])

    def _bring_home(self, own: int) -> None:
        """Each replay's result is in the same memory, which others may have taken views of."""
        table, (handle, home) = self._store.table, self._homes[own]
        if type(fresh := table[own]) is Opaque:
            if table.get(handle) is home:
                table[handle] = self._outer[handle] = fresh
                self._homes[own] = handle, fresh
            return
        home[1].copy_(fresh[1])
        if fresh[1].dtype is torch.uint8:  # A token, whose storage owns an autograd graph.
            vars(home[1].untyped_storage()).update(vars(fresh[1].untyped_storage()))
        table[own] = fresh[0], home[1]
