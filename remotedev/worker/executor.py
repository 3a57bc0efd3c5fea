"""Runs batches of commands, in order, on one thread."""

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
from .core import core
from .device import devices
from .device.events import Events
from .distributed import member
from .distributed.collectives import Collectives
from .distributed.flights import Flights
from .failures import Effects, Failures
from .kernels import functions, triton_launches, triton_names
from .kernels.captures import Capture
from .kernels.compiled import CompiledGraph
from .kernels.whole_graphs import WholeGraph
from .port import Port
from .python.calls import Calls
from .results import run_and_describe
from .runner import Runner, Unreadable, undecodable
from .store import Store, bytes_meta
from .transfer import downloads
from .transfer.disk_cache import DiskCache
from .transfer.hub import Hub
from .transfer.peer import Copies

_ONE_ELEMENT = torch.zeros((), dtype=torch.int64)
# What these check has failed already. Programs catch their errors and try again.
_CHECKS = ("aten::_linalg_check_errors",)
# These run beside collectives. Any other message may reach any tensor, so it waits for them all.
_BESIDE_COLLECTIVES = (
    *(m.Collective, m.AwaitCollectives, m.ResizeStorage),  # They wait for what they need.
    m.QueryCollective,
    *(m.Define, m.DefineGraph, m.DefineKernel, m.StoreObject, m.Bind, m.FollowSettings),
    *(m.RecordEvent, m.ProfilerMark, m.QueryDevice, m.ChooseAttention, m.HasOperator),
    *(m.GetRandom, m.SetRandom, m.KeepRandom, m.SeedAll, m.ListCache),
)


class Executor:
    def __init__(self, port: Port, name: str, follower: settings.Follower) -> None:
        self._port = port
        self._name = name
        self._store = store = Store()
        self.table = store.table
        self._failures = failures = Failures(store, self._position, port.announce)
        self._devices = own = devices.Devices(store)
        self._settings = follower
        self._unconfirmed = [0, 0]
        self._captures: dict[int, Capture] = {}  # Those under way, by the client's thread.
        self._listed: list[Any] = []
        self._commands: Iterator[Any] = iter(self._listed)
        self._run_in_core: Callable[..., Any] | None = None
        self._taken = 0  # How many commands there have been, those still in `_commands` included.
        self._events = events = Events(store)
        self._flights = flights = Flights(failures, self._fail)
        self.calls = calls = Calls(store, failures, own, port)
        copies = Copies(store, failures, port.exchange, self._fail)
        hub = Hub()
        cache = DiskCache(port.ask_for_entry, hub)
        port.handlers[m.FetchChunk] = cache.fetch_ahead
        self._late_replies = downloads.LateReplies(port)
        self._functions: dict[str, Callable[..., Any]] = {
            "download_if_changed": downloads.download_if_changed,
            "download_later": downloads.download_later,
            "upload_and_keep": cache.upload_and_keep,
            "keep_on_disk": cache.keep_on_disk,
            "upload_from_disk": cache.upload_from_disk,
        }
        importer, table = SourceImporter(), store.table
        self.handlers: dict[type[m.Message], Callable[[Any], Any]] = {
            m.Define: self._define,
            m.DefineGraph: lambda c: table.update({c.handle: CompiledGraph(c)}),
            m.CompileWhole: _plain(lambda r: table.setdefault(r.handle, WholeGraph(r)).compile()),
            m.DefineKernel: lambda c: table.update({c.handle: triton_launches.Kernel(c)}),
            m.CompileKernel: _plain(lambda r: table[r.kernel].compile(r)),
            m.ListTriton: _plain(lambda r: triton_names.listing(r.name)),
            m.ReadKernelTimes: _plain(lambda r: table[r.kernel].read_times()),
            m.DescribeTriton: _plain(lambda r: triton_launches.describe(torch.device(r.device))),
            m.StoreObject: lambda c: table.update({c.handle: c.data}),
            m.Bind: self._bind,
            m.Unbind: lambda c: table[c.handle][0].unbind(),
            m.AddSources: lambda c: importer.add(c.sources),
            m.FollowSettings: lambda c: self._settings.follow(c.changed),
            m.SetVariables: lambda c: os.environ.update(c.variables),
            m.OpenDevice: own.open,
            m.SetRandom: own.set_random,
            m.TuneDevice: own.tune,
            m.KeepRandom: self._capturable(own.keep_random, "handle"),
            m.ShareRandom: self._capturable(own.share_random, "source", "destination"),
            m.SeedAll: lambda c: torch.manual_seed(c.seed),
            m.SplitRandom: own.split_random,
            m.Invalidate: lambda c: failures.invalidate(c.handle),
            m.Acknowledge: failures.acknowledge,
            m.Restore: failures.restore,
            m.EndThread: self._end_thread,
            m.ProfilerMark: events.mark,
            m.Send: copies.send,
            m.Receive: copies.receive,
            m.Synchronize: _plain(self._synchronize),
            m.QueryErrorEffects: _plain(lambda r: failures.assess(r.ids, r.in_full)),
            m.RecordEvent: _plain(lambda r: (events.record_event(r), bool(failures.pending))),
            m.QueryEvent: _plain(events.query_event),
            m.ReadMarks: _plain(events.read_marks),
            m.ListDevices: _plain(lambda _: devices.available()),
            m.BuildCore: _plain(lambda _: core.load(retry=True)),
            m.QueryDevice: _plain(own.query),
            m.GetRandom: _plain(own.get_random),
            m.ChooseAttention: _plain(functions.choose_attention),
            m.HasOperator: _plain(lambda r: functions.has_operator(r.name, r.modules)),
            m.RunTrial: _plain(lambda r: trials.run_for_reply(r.name, r.device)),
            m.BeginCapture: _plain(self._begin_capture),
            m.EndCapture: _plain(self._end_capture),
            m.Replay: self._replay,
            m.Collective: Collectives(store, failures, flights, self._fail).run,
            m.AwaitCollectives: lambda c: flights.join(c.numbers),
            m.QueryCollective: _plain(lambda r: flights.has_ended(r.number)),
            m.ResizeStorage: self._resize,
            m.DescribeHost: _plain(lambda r: member.describe(name, r.device)),
            m.OpenGroup: _plain(self._open_group),
            m.ProbePeers: _plain(lambda r: table[r.group].mesh.probe(r.peers)),
            m.JoinGroup: _plain(lambda r: table[r.group].join(r)),
            m.Echo: _plain(lambda _: None),
            m.ListCache: _plain(cache.open),
            m.FindHubFile: _plain(hub.find),
            Call: calls.run,
            CallAhead: calls.run,
        }

    def close(self) -> None:
        self.table.clear()

    def run_next_batch(self) -> None:
        start = time.perf_counter()
        frame = self._port.next_batch()
        self._events.idle_seconds += time.perf_counter() - start
        self._run_batch(frame)

    def _position(self) -> int:
        """Of the command that is running."""
        return self._taken - length_hint(self._commands) - 1

    def _run_batch(self, frame: Frame) -> None:
        batch, start = pickle.loads(frame.meta), self._taken
        if len(frame.blob):
            batch[-1][1][-1] += (frame.blob,)
        if not self._run_in_core:
            self._look_for_core()
        for self._failures.thread, self._listed in batch:
            self._commands, self._taken = iter(self._listed), self._taken + len(self._listed)
            self._run_commands()
        self._confirm(self._taken - start, len(frame.meta) + len(frame.blob))

    def _look_for_core(self) -> None:
        if core.run_many:
            self._run_in_core = core.run_many
            for entry in list(self.table.values()):
                if isinstance(entry, Runner):
                    entry.use_core()

    def _run_commands(self) -> None:
        commands, table = self._commands, self.table
        while length_hint(commands) and (command := _warning_in_python(self._run_ops, commands)):
            if type(command) is not tuple:
                self._reply_to(command)
            elif (runner := table[command[0]]).is_read:
                self._answer(command[-1], runner.template.op, self._ask, runner, command)
            else:  # The program has not asked for this wait, so it is no place for other errors.
                action = _warning_in_python, self._ask, runner, command
                self._answer_now(command[-1], runner.template.op, *action)

    def _run_ops(self, commands: Iterator[Any]) -> Any:
        """Run commands up to the first that needs a reply, and return that one."""
        store, table = self._store, self.table
        failed, windows, captures = self._failures.failed, self._failures.windows, self._captures
        flying, blank = self._flights.flying, self._failures.blank
        in_core = self._run_in_core
        while True:
            if in_core and not (failed or windows or captures or blank or flying):
                try:
                    command = in_core(commands, table, store.exposed, store.reserved)
                except Exception as error:
                    command = self._listed[-length_hint(commands) - 1]
                    runner = table[command[0]]
                    self._fail(error, runner.template.op, runner.effects(command))
                    continue
            else:
                command = next(commands, None)
            if command is None:
                return None
            if flying:
                self._join_collectives(command)
            if type(command) is int:
                if failed or windows or blank:
                    self._failures.free(command, table.get(command))
                table.pop(command, None)
                if command in store.exposed or store.reserved:
                    store.forget(command)
                    for capture in captures.values():
                        capture.free(command)
            elif type(command[0]) is str:
                message = self._decode(*command)
                if (flying or blank) and not isinstance(message, _BESIDE_COLLECTIVES):
                    self._flights.join_all()
                    blank.clear()  # It may write them unseen.
                if isinstance(message, m.Request):
                    return message
                if message:
                    self._carry_out(message)
            elif (runner := table[command[0]]).waits:
                return command
            elif failed or windows or captures or blank:
                self._run_checked(runner, command)
            else:
                try:
                    runner.run(command)
                except Exception as error:
                    self._fail(error, runner.template.op, runner.effects(command))

    def _join_collectives(self, command: Any) -> None:
        """Those that a free or an op has to follow."""
        if type(command) is int:
            self._flights.release(command)
        elif type(command[0]) is not str:
            runner = self.table[command[0]]
            if runner.objects or runner.template.op == "backward":  # They hold tensors unseen.
                self._flights.join_all()
            else:
                self._flights.join_for(runner.effects(command))

    def _resize(self, command: m.ResizeStorage) -> None:
        """The client has the new size already, so a late error holds back only a loss of values."""
        handle, store, failures = command.handle, self._store, self._failures
        effects = Effects([], [handle], [], [], torch.device("cpu"))
        self._flights.join_for(effects)
        window = failures.windows.get(failures.thread)
        if not command.new and handle in failures.failed:  # There is no value to lose.
            del failures.failed[handle]
            if window:
                window.older.discard(handle)
        if window and handle in window.older and command.old > command.new:
            return
        was_empty = not store.nbytes(handle)
        try:
            store.resize(handle, command.old, command.new)
        except Exception as error:
            made = [(handle, bytes_meta(command.new))] * was_empty
            device = store.entry(handle)[1].device
            self._fail(error, "resize_", Effects([], [], [], made, device))
        else:
            failures.blank.discard(handle)
            if was_empty and command.new:
                failures.blank.add(handle)

    def _decode(self, name: str, ticket: int, fields: bytes) -> Any:
        try:
            return m.unpack(name, pickle.loads(fields))
        except Exception as error:
            if ticket:
                self._port.reply_error(ticket, self._describe(undecodable(error), name))
            else:
                self._fail(undecodable(error), name, None)
            return None

    def _confirm(self, commands: int, nbytes: int) -> None:
        owed = self._unconfirmed = [self._unconfirmed[0] + commands, self._unconfirmed[1] + nbytes]
        if owed[0] >= m.WINDOW_COMMANDS // 8 or owed[1] >= m.WINDOW_BYTES // 8:
            self._port.announce(m.Progress(*owed))
            self._unconfirmed = [0, 0]
            core.note_work(owed[0])

    def _run_checked(self, runner: Runner, command: m.Op) -> None:
        effects = runner.effects(command)
        if self._failures.admit(effects):
            capture = self._captures.get(self._failures.thread)
            run = partial(capture.add, runner) if capture else runner.run
            self._attempt(partial(run, command), runner.template.op, effects)

    def _attempt(self, action: Callable[[], None], op: Any, effects: Effects) -> None:
        try:
            action()
        except Exception as error:
            self._fail(error, op, effects)
        else:
            self._failures.succeeded(effects)

    def _bind(self, command: m.Bind) -> None:
        self.table[command.ticket].bind(command.storages, command.objects)
        self._failures.note_made([handle for _, handle in command.storages])

    def _synchronize(self, _: m.Synchronize) -> None:
        self._devices.synchronize()
        self._late_replies.finish()  # The client may be about to close the link.

    def _end_thread(self, _: m.EndThread) -> None:
        self._captures.pop(self._failures.thread, None)
        self._failures.end_thread()

    def _begin_capture(self, request: m.BeginCapture) -> None:
        capture = Capture(self._store, torch.device(request.device), request.pool)
        self.table[request.ticket] = capture
        self._captures[self._failures.thread] = capture

    def _end_capture(self, _: m.EndCapture) -> None:
        self._late_replies.finish()  # Another thread's wait for the GPU would spoil the capture.
        self._captures.pop(self._failures.thread).finish()

    def _capturable(self, handler: Callable[[Any], None], *handles: str) -> Callable[[Any], None]:
        """For a command that a capture records. `handles` are the fields that hold one."""

        def carry_out(command: m.Command) -> None:
            if capture := self._captures.get(self._failures.thread):
                return capture.add_command(handler, command, handles)
            handler(command)

        return carry_out

    def _replay(self, command: m.Replay) -> None:
        capture, failures = self.table[command.capture], self._failures
        if not (failures.failed or failures.windows):
            try:
                return capture.replay()  # type: ignore[no-any-return]
            except Exception as error:
                self._fail(error, "a replayed graph", None)
        effects = capture.effects()
        if cause := failures.blame(effects.reads) or failures.pending:
            failures.skip(effects, cause)
        else:
            self._attempt(capture.replay, "a replayed graph", effects)
        for handle in effects.replaces:  # They hold the results of an earlier replay.
            failures.invalidate(handle, is_new=False)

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
        if "DefaultCPUAllocator: can't allocate" in str(error) and type(error) is RuntimeError:
            error = torch.OutOfMemoryError(*error.args).with_traceback(error.__traceback__)
        described = describe_error(error, with_traceback=op in ("Call", "CallAhead"))
        name = op if isinstance(op, str) else getattr(self.table.get(op), "name", None)
        return described | {"op": str(name or "compiled graph"), "on": self._name}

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
            if type(answer := action(*arguments)) is downloads.Copying:
                return self._late_replies.add(ticket, answer)
            if answer:
                return self._port.reply(ticket, *answer)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            return self._port.reply_error(ticket, self._describe(error, op))
        self._port.reply_error(ticket, self._failures.report())  # It met a tensor with no value.

    def _ask(self, runner: Runner, command: m.Op) -> Any:
        failures = self._failures
        is_checked = failures.failed or failures.windows or failures.blank
        effects = runner.effects(command) if is_checked else None
        if effects and failures.bar(effects):
            return (True,) if runner.template.op in _CHECKS else None
        answer = run_and_describe(self._store, runner, command)
        if effects:
            failures.succeeded(effects)
        return answer

    def _open_group(self, request: m.OpenGroup) -> dict[str, Any]:
        made = member.Member(request.is_local, request.heartbeat, self._port.give_up)
        self.table[request.ticket] = made
        return made.mesh.endpoint

    def _define(self, command: m.Define) -> None:
        try:
            runner = self._runner_for(Template(*pickle.loads(command.template)))
        except Exception as error:
            runner = Unreadable(command.outputs, error, self._store)
        self.table[command.handle] = runner

    def _runner_for(self, template: Template) -> Runner:
        try:
            function, is_op = self._find(template.op), functions.is_aten_op(template)
        except Exception:  # Let each use raise it, and work once the operator is there.
            is_op = False

            def function(*args: Any, **kwargs: Any) -> Any:
                return self._find(template.op)(*args, **kwargs)

        return Runner(template, function, self._store, is_op)

    def _find(self, op: str | int) -> Any:
        if isinstance(op, str):
            return self._functions.get(op) or functions.find(op)
        return self.table[op].run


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
