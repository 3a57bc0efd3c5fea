"""Runs batches of commands, in order, on one thread."""

import importlib.util
import os
import pickle
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import length_hint
from typing import Any

import torch

from ..protocol import settings, trials
from ..protocol.templates import Template
from ..protocol.values import Encoder, describe_error
from ..wire import messages as m
from ..wire.calls import Call, CallAhead
from ..wire.frames import Frame
from ..wire.importer import SourceImporter
from . import devices, functions
from .captures import Capture
from .clocks import Clocks
from .compiled import CompiledGraph
from .copies import Copies
from .disk_cache import DiskCache
from .failures import Effects, Failures
from .groups import member
from .groups.collectives import Collectives
from .port import Port
from .python.calls import Calls
from .results import run_and_describe
from .store import Store
from .templates import Runner

_ONE_ELEMENT = torch.zeros((), dtype=torch.int64)


class Executor:
    def __init__(self, port: Port, name: str) -> None:
        self._port = port
        self._name = name
        self._store = store = Store()
        self._failures = failures = Failures(store)
        self._devices = own = devices.Devices(store)
        self._settings = settings.Follower()
        self._unconfirmed = [0, 0]
        self._captures: list[Capture] = []  # The one under way, if any.
        self._clocks = clocks = Clocks(store)
        calls = Calls(store, failures, own, port)
        copies = Copies(store, failures, port.exchange, self._fail)
        cache = DiskCache(port.ask_for_entry)
        self._functions = {
            "upload_and_keep": cache.upload_and_keep,
            "upload_from_disk": cache.upload_from_disk,
        }
        importer, table = SourceImporter(), store.table
        self.handlers: dict[type[m.Message], Callable[[Any], Any]] = {
            m.Define: self._define,
            m.DefineGraph: lambda c: table.update({c.handle: CompiledGraph(c)}),
            m.Keep: lambda c: table.update({c.handle: c.data}),
            m.Bind: lambda c: table[c.ticket].bind(c.storages, c.objects),
            m.Vacate: lambda c: table[c.handle][0].vacate(),
            m.AddSources: lambda c: importer.add(c.sources),
            m.FollowSettings: lambda c: self._settings.follow(c.changed),
            m.SetVariables: lambda c: os.environ.update(c.variables),
            m.OpenDevice: own.open,
            m.SetRandom: own.set_random,
            m.KeepRandom: own.keep_random,
            m.Begin: lambda c: failures.begin(c.number),
            m.End: lambda c: failures.end(c.number),
            m.Unfinished: lambda c: failures.leave_unfinished(c.handle),
            m.Acknowledge: lambda c: failures.acknowledge(c.ids),
            m.MarkMoment: clocks.mark,
            m.Send: copies.send,
            m.Receive: copies.receive,
            m.Synchronize: _plain(lambda _: own.synchronize()),
            m.Check: lambda r: None if failures.blame(r.handles) else (None,),
            m.Assess: _plain(lambda _: failures.assess()),
            m.RecordEvent: _plain(lambda r: (clocks.record_event(r), bool(failures.pending))),
            m.QueryEvent: _plain(clocks.query_event),
            m.ReadMarks: _plain(clocks.read_marks),
            m.ListDevices: _plain(lambda _: devices.available()),
            m.QueryDevice: _plain(own.query),
            m.GetRandom: _plain(own.get_random),
            m.ChooseAttention: _plain(functions.choose_attention),
            m.HasPackage: _plain(lambda r: importlib.util.find_spec(r.name) is not None),
            m.HasOperator: _plain(lambda r: functions.has_operator(r.name, r.modules)),
            m.RunTrial: _plain(lambda r: trials.run_for_reply(r.name, r.device)),
            m.BeginCapture: _plain(self._begin_capture),
            m.EndCapture: _plain(lambda _: self._captures.pop().finish()),
            m.Replay: self._replay,
            m.Collective: Collectives(store, failures, self._fail).run,
            m.DescribeHost: _plain(lambda r: member.describe(name, r.device)),
            m.OpenGroup: _plain(self._open_group),
            m.ProbePeers: _plain(lambda r: table[r.group].mesh.probe(r.peers)),
            m.HostStore: _plain(lambda r: table[r.group].host_store(r.address)),
            m.JoinGroup: _plain(lambda r: table[r.group].join(r)),
            m.Echo: _plain(lambda _: None),
            m.ListCache: _plain(cache.open),
            Call: calls.run,
            CallAhead: calls.run,
        }

    def close(self) -> None:
        self._store.table.clear()

    def run_next_batch(self) -> None:
        start = time.perf_counter()
        frame = self._port.next_batch()
        self._clocks.idle_seconds += time.perf_counter() - start
        self._run_batch(frame)

    def _run_batch(self, frame: Frame) -> None:
        batch = pickle.loads(frame.meta)
        if len(frame.blob):
            batch[-1] += (frame.blob,)
        commands, table = iter(batch), self._store.table
        while length_hint(commands) and (command := _warning_in_python(self._run_ops, commands)):
            if type(command) is not tuple:
                self._reply_to(command)
                continue
            runner = table[command[0]]
            action = (self._ask,) if runner.is_read else (_warning_in_python, self._ask)
            self._answer(command[-1], runner.template.op, *action, runner, command)
        self._confirm(len(batch), len(frame.meta) + len(frame.blob))

    def _run_ops(self, commands: Iterator[Any]) -> Any:
        """Run commands up to the first that needs a reply, and return that one."""
        store, table = self._store, self._store.table
        failed, pending = self._failures.failed, self._failures.pending
        captures = self._captures
        for command in commands:
            if type(command) is int:
                table.pop(command, None)
                if command in store.exposed or store.reserved:
                    store.forget(command)
                    if captures:
                        captures[0].free(command)
                if failed or pending:
                    self._failures.forget(command)
            elif type(command[0]) is str:
                if isinstance(message := m.unpack(*command), m.Request):
                    return message
                self._carry_out(message)
            elif (runner := table[command[0]]).waits:
                return command
            elif failed or pending or captures:
                self._run_checked(runner, command)
            else:
                try:
                    runner.run(command)
                except Exception as error:
                    self._fail(error, runner.template.op, runner.effects(command))
        return None

    def _confirm(self, commands: int, nbytes: int) -> None:
        owed = self._unconfirmed = [self._unconfirmed[0] + commands, self._unconfirmed[1] + nbytes]
        if owed[0] >= m.WINDOW_COMMANDS // 8 or owed[1] >= m.WINDOW_BYTES // 8:
            self._port.announce(m.Progress(owed[0], owed[1], bool(self._failures.pending)))
            self._unconfirmed = [0, 0]

    def _run_checked(self, runner: Runner, command: m.Op) -> None:
        effects = runner.effects(command)
        if self._failures.admit(effects):
            run = partial(self._captures[0].add, runner) if self._captures else runner.run
            self._attempt(partial(run, command), runner.template.op, effects)

    def _attempt(self, action: Callable[[], None], op: Any, effects: Effects) -> None:
        try:
            action()
        except Exception as error:
            self._fail(error, op, effects)
        else:
            self._failures.succeeded(effects)

    def _begin_capture(self, request: m.BeginCapture) -> None:
        capture = Capture(self._store, torch.device(request.device), request.pool)
        self._store.table[request.ticket] = capture
        self._captures[:] = [capture]

    def _replay(self, command: m.Replay) -> None:
        capture, failures = self._store.table[command.capture], self._failures
        if not (failures.failed or failures.pending):
            try:
                return capture.replay()  # type: ignore[no-any-return]
            except Exception as error:
                self._fail(error, "a replayed graph", capture.effects())
                return None
        effects = capture.effects()
        failures.blame(effects.reads)
        if failures.pending:  # It may hold an optimizer's step, which any error skips.
            return failures.skip(effects, failures.pending[0])
        return self._attempt(capture.replay, "a replayed graph", effects)

    def _fail(self, error: Exception, op: Any, effects: Effects | None) -> m.ErrorReport:
        failure = self._failures.record(self._describe(error, op))
        if effects:
            self._failures.skip(effects, failure)
        return failure.error

    def _describe(self, error: BaseException, op: Any) -> m.ErrorReport:
        if reason := self._devices.ruined():
            raise self._port.give_up(
                f"an error ruined its device context, so every tensor on it is gone: {reason}"
            )
        described = describe_error(error, with_traceback=op in ("Call", "CallAhead"))
        return described | {"op": op if isinstance(op, str) else "compiled graph", "on": self._name}

    def _carry_out(self, command: m.Command) -> None:
        try:
            self.handlers[type(command)](command)
        except Exception as error:
            self._fail(error, type(command).__name__, None)

    def _reply_to(self, request: m.Request[Any]) -> None:
        handler = self.handlers[type(request)]
        answer = self._answer_now if request.ignores_errors else self._answer
        answer(request.ticket, type(request).__name__, handler, request)
        if isinstance(request, Call):
            self._settings.restore()

    def _answer(self, ticket: int, op: Any, action: Callable[..., Any], *arguments: Any) -> None:
        """Reply with the action's (value, blob), unless an earlier error has to come first."""
        if self._failures.pending:
            return self._port.reply_error(ticket, self._failures.report())
        self._answer_now(ticket, op, action, *arguments)

    def _answer_now(
        self, ticket: int, op: Any, action: Callable[..., Any], *arguments: Any
    ) -> None:
        try:
            if answer := action(*arguments):
                return self._port.reply(ticket, *answer)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            return self._port.reply_error(ticket, self._describe(error, op))
        self._port.reply_error(ticket, self._failures.report())  # It met a tensor with no value.

    def _ask(self, runner: Runner, command: m.Op) -> Any:
        failures = self._failures
        effects = runner.effects(command) if failures.failed else None
        if effects and failures.blame(effects.reads):
            return None
        answer = run_and_describe(self._store, runner, command)
        if effects:
            failures.succeeded(effects)
        return answer

    def _open_group(self, request: m.OpenGroup) -> dict[str, Any]:
        made = member.Member(request.is_local, request.heartbeat, self._port.give_up)
        self._store.table[request.ticket] = made
        return made.mesh.door

    def _define(self, command: m.Define) -> None:
        template = Template(*command.template)
        try:
            function = self._find(template.op)
        except Exception:  # Let each use raise it, and work once the operator is there.

            def function(*args: Any, **kwargs: Any) -> Any:
                return self._find(template.op)(*args, **kwargs)

        self._store.table[command.handle] = Runner(template, function, self._store)

    def _find(self, op: str | int) -> Any:
        if isinstance(op, str):
            return self._functions.get(op) or functions.find(op)
        return self._store.table[op].run


def _plain(answer: Callable[[Any], object]) -> Callable[[Any], Any]:
    """A handler whose reply is plain data."""

    def handler(request: Any) -> Any:
        encoder = Encoder()
        return encoder.encode(answer(request)), encoder.blob

    return handler


def _warning_in_python(action: Callable[..., Any], *arguments: Any) -> Any:
    """Operators called directly print their warnings, unless a Tensor method is on the stack."""
    results = []

    def inside(_: object) -> int:
        results.append(action(*arguments))
        return 0

    _ONE_ELEMENT.apply_(inside)
    return results[0]
