"""Runs batches of commands, in order, on one thread."""

import importlib.util
import pickle
from collections.abc import Callable, Iterator
from operator import length_hint
from typing import Any

import torch

from ..protocol import internals
from ..protocol.commands import WINDOW_BYTES, WINDOW_COMMANDS, Template
from ..protocol.frames import Frame
from ..protocol.tensors import HANDLE_MASK, from_bytes
from ..protocol.values import Encoder, describe_error
from . import devices, functions
from .calls import Calls
from .compiled import CompiledGraph
from .copies import Copies
from .failures import Effects, Failures
from .port import Port
from .results import Results, is_describable, placement
from .store import Store
from .templates import Command, Runner, flattened

_ONE_ELEMENT = torch.zeros((), dtype=torch.int64)


class Executor:
    def __init__(self, port: Port, route: int, name: str) -> None:
        self._port = port
        self._name = name
        self._store = store = Store()
        self._failures = failures = Failures(store, route)
        self._devices = devices.Devices(store)
        self._calls = Calls(store, failures, self._devices, port)
        self._unconfirmed = [0, 0]
        copies = Copies(store, failures, port.exchange, self._fail)
        # These make no reply. Their errors are late ones.
        self._commands: dict[str, Callable[..., object]] = {
            "define": self._define,
            "keep": store.table.__setitem__,
            "bind": lambda ticket, *chosen: store.table[ticket].bind(*chosen),
            "graph": lambda handle, *graph: store.table.update({handle: CompiledGraph(*graph)}),
            "vacate": lambda handle: store.table[handle][0].vacate(),
            "sources": self._calls.add_sources,
            "settings": self._calls.follow_settings,
            "acknowledge": failures.acknowledge,
            "begin_step": failures.begin_step,
            "end_step": self._end_step,
            "open": self._devices.open,
            "seed": self._devices.seed,
            "set_rng_state": lambda name, data: self._devices.set_rng_state(name, _state(data)),
            "generator": self._set_generator,
            "send": copies.send,
            "receive": copies.receive,
        }
        # These take a ticket first, and reply with plain data.
        self._questions: dict[str, Callable[..., object]] = {
            "synchronize": self._devices.synchronize,
            "devices": devices.available,
            "query": self._devices.query,
            "get_rng_state": self._devices.get_rng_state,
            "generator_state": lambda handle: bytes(store.table[handle].get_state().tolist()),
            "attention_choice": lambda args, named: functions.attention_choice(*args, **named),
            "has_package": lambda name: importlib.util.find_spec(name) is not None,
            "has_operator": functions.has_operator,
        }

    def close(self) -> None:
        self._store.table.clear()

    def run_batch(self, frame: Frame) -> None:
        batch = pickle.loads(frame.meta)
        if len(frame.blob):
            batch[-1] += (frame.blob,)
        commands, table = iter(batch), self._store.table
        while length_hint(commands) and (command := _warning_in_python(self._run_ops, commands)):
            if type(command[0]) is str:
                self._reply_to(*command)
                continue
            runner = table[command[0]]
            action = (self._ask,) if runner.is_read else (_warning_in_python, self._ask)
            self._answer(command[-1], runner.template.op, *action, runner, command)
        self._confirm(len(batch), len(frame.meta) + len(frame.blob))

    def _run_ops(self, commands: Iterator[Any]) -> Any:
        """Run commands up to the first that needs a reply, and return that one."""
        store, table = self._store, self._store.table
        failed, pending = self._failures.failed, self._failures.pending
        for command in commands:
            if type(command) is int:
                table.pop(command, None)
                if command in store.exposed or store.reserved:
                    store.forget(command)
                if failed or pending:
                    self._failures.forget(command)
            elif type(command[0]) is str:
                if command[0] not in self._commands:
                    return command
                self._carry_out(*command)
            elif (runner := table[command[0]]).waits:
                return command
            elif failed or pending:
                self._run_checked(runner, command)
            else:
                try:
                    runner.run(command)
                except Exception as error:
                    self._fail(error, runner.template.op, runner.effects(command))
        return None

    def _confirm(self, commands: int, nbytes: int) -> None:
        owed = self._unconfirmed = [self._unconfirmed[0] + commands, self._unconfirmed[1] + nbytes]
        if owed[0] >= WINDOW_COMMANDS // 8 or owed[1] >= WINDOW_BYTES // 8:
            self._port.event("progress", *owed)
            self._unconfirmed = [0, 0]

    def _run_checked(self, runner: Runner, command: Command) -> None:
        effects = runner.effects(command)
        if self._failures.admit(effects):
            try:
                runner.run(command)
            except Exception as error:
                self._fail(error, runner.template.op, effects)
            else:
                self._failures.succeeded(effects)

    def _fail(self, error: Exception, op: Any, effects: Effects | None) -> dict[str, Any]:
        failure = self._failures.record(self._describe(error, op))
        if effects:
            self._failures.skip(effects, failure)
        return failure.error

    def _describe(self, error: BaseException, op: Any) -> dict[str, Any]:
        if reason := self._devices.ruined():
            raise self._port.give_up(
                f"an error ruined its device context, so every tensor on it is gone: {reason}"
            )
        described = describe_error(error, with_traceback=op == "call")
        return described | {"op": op if isinstance(op, str) else "compiled graph", "on": self._name}

    def _carry_out(self, name: str, *arguments: Any) -> None:
        try:
            self._commands[name](*arguments)
        except Exception as error:
            self._fail(error, name, None)

    def _reply_to(self, name: str, *arguments: Any) -> None:
        if name == "call":
            self._answer(arguments[0], name, self._calls.run, *arguments)
            self._calls.restore_settings()
        elif name == "barrier":
            self._port.reply(arguments[0], None)
        else:
            self._answer(arguments[0], name, self._plain_answer, name, *arguments[1:])

    def _answer(self, ticket: int, op: Any, action: Callable[..., Any], *arguments: Any) -> None:
        """Reply with the action's (value, blob), unless an earlier error has to come first."""
        if not self._failures.pending:
            try:
                if answer := action(*arguments):
                    return self._port.reply(ticket, *answer)
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                return self._port.reply_error(ticket, self._describe(error, op))
        return self._port.reply_error(ticket, self._failures.report())

    def _plain_answer(self, name: str, *arguments: Any) -> Any:
        encoder = Encoder()
        return encoder.encode(self._questions[name](*arguments)), encoder.blob

    def _ask(self, runner: Runner, command: Command) -> Any:
        failures = self._failures
        effects = runner.effects(command) if failures.failed else None
        if effects and failures.blame(effects.reads):
            return None
        args, kwargs = runner.arguments(command)
        if not runner.template.written:
            value = runner.function(*args, **kwargs)
            if type(value) in (bool, int, float):
                return (value,)
            if type(value) is bytearray:
                return None, value
            written, before = [], []
        else:
            chosen = [args[k] if isinstance(k, int) else kwargs[k] for k in runner.template.written]
            written = [tensor for tensor in flattened(chosen) if tensor is not None]
            before = [placement(tensor) for tensor in written]
            value = runner.function(*args, **kwargs)
        if effects:
            failures.succeeded(effects)
        if any(torch.is_tensor(item) and not is_describable(item) for item in flattened(value)):
            raise NotImplementedError(
                "remote devices do not support quantized or mkldnn tensors. Use them in dev.run()."
            )
        results = self._store.table[command[-1]] = Results(self._store, written, exposed=False)
        for position, _, _ in runner.tensors:
            handle = command[position] & HANDLE_MASK
            if (base := self._store.table[handle][1]) is not None:
                results.known[internals.storage_identity(base.untyped_storage())] = handle
        moved = [
            [index, results.add_tensor(tensor)]
            for index, tensor in enumerate(written)
            if placement(tensor) != before[index]
        ]
        return results.message(results.encode(value), moved=moved), results.blob

    def _define(self, handle: int, fields: tuple[Any, ...]) -> None:
        template = Template(*fields)
        try:
            function = self._find(template.op)
        except Exception:  # Let each use raise it, and work once the operator is there.

            def function(*args: Any, **kwargs: Any) -> Any:
                return self._find(template.op)(*args, **kwargs)

        self._store.table[handle] = Runner(template, function, self._store)

    def _find(self, op: str | int) -> Any:
        return functions.find(op) if isinstance(op, str) else self._store.table[op].specialise()

    def _end_step(self, step: int, new_state: list[int]) -> None:
        if self._failures.end_step(new_state):
            self._port.event("skipped_step", step)

    def _set_generator(self, handle: int, device: str, state: int | bytearray) -> None:
        generator = self._store.table.get(handle) or torch.Generator(device)
        self._store.table[handle] = generator
        if isinstance(state, int):
            generator.manual_seed(state)
        else:
            generator.set_state(_state(state))


def _warning_in_python(action: Callable[..., Any], *arguments: Any) -> Any:
    """Operators called directly print their warnings, unless a Tensor method is on the stack."""
    results = []

    def inside(_: object) -> int:
        results.append(action(*arguments))
        return 0

    _ONE_ELEMENT.apply_(inside)
    return results[0]


def _state(data: bytearray) -> torch.Tensor:
    return from_bytes(data, torch.uint8, (len(data),))
