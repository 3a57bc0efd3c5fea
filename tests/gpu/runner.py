"""Takes the three sides through the checks together, until a deadline."""

import re
import resource
import time
from dataclasses import dataclass

from . import comparing
from .processes import MODES, NATIVE, SIDES, Failure, Process, Timeout
from .requirements import CannotRun, is_missing

PASSED, FAILED, NOT_RUN, NO_REFERENCE = "passed", "FAILED", "not run", "with no reference"
_SECONDS_TO_START = 240  # The first start builds the core.
_SHARE_FOR_TIMINGS = 0.125
_TOO_LATE = "the time was up"
# With this limit a CPU refuses a huge tensor as a GPU does, however the kernel overcommits.
_CPU_ADDRESS_SPACE = 256 << 30


@dataclass
class Outcome:
    check: str
    case: str
    mode: str
    status: str
    detail: str = ""
    is_identical: bool = False
    seconds: tuple = ()  # Of a timing: natively, and in this mode.


class Run:
    def __init__(self, checks, options, folder):
        self.checks, self.outcomes, self.machine = checks, [], None
        self._device = options.device
        self._processes = {
            name: Process(name, options.device, options.checks, folder) for name in SIDES
        }
        self._cannot_start = {}
        self._deadline = 0

    def until(self, deadline):
        if self._device == "cpu" and resource.getrlimit(resource.RLIMIT_AS)[0] < 0:
            resource.setrlimit(resource.RLIMIT_AS, (_CPU_ADDRESS_SPACE, resource.RLIM_INFINITY))
        has_timings = any(check.is_timing for check in self.checks)
        reserve = (deadline - time.monotonic()) * _SHARE_FOR_TIMINGS * has_timings
        self._deadline, waiting = deadline, list(self.checks)
        try:
            self._begin()
            while waiting:
                start = time.monotonic()
                self._deadline = deadline if waiting[0].is_timing else deadline - reserve
                self._run_check(waiting[0])
                print(f"{waiting.pop(0).name}: {time.monotonic() - start:.0f} s", flush=True)
        except KeyboardInterrupt:
            for check in waiting:
                self._record(check, "", NOT_RUN, "it was interrupted")
        finally:
            for process in self._processes.values():
                process.stop()

    def _begin(self):
        print("Starting. The first run compiles remotedev's core, for about 30 s.", flush=True)
        for process in self._processes.values():
            process.start()
        native = self._processes[NATIVE]
        native.send("describe")
        try:
            self.machine = native.receive(self._deadline)
        except Timeout:
            return  # Each check will be reported as not run.
        except Failure as failure:
            raise CannotRun(
                f"torch itself could not use {self._device}: {failure}\n"
                "It needs a GPU, its driver and a CUDA build of torch. --device cpu needs none."
            ) from None
        self._await_start(MODES)

    def _await_start(self, names):
        for name in names:
            self._processes[name].send("describe")
        limit = min(time.monotonic() + _SECONDS_TO_START, self._deadline)
        for name in names:
            try:
                self._processes[name].receive(limit)
            except Failure as failure:
                if not self._was_cut_short(failure):
                    self._cannot_start[name] = Failure(f"it could not start: {failure}")

    def _was_cut_short(self, answer):
        return isinstance(answer, Timeout) and time.monotonic() >= self._deadline

    def _ask(self, names, seconds, *request):
        """Each side's answer or Failure, or None where the time was up."""
        answers = {name: self._cannot_start.get(name) for name in names}
        if time.monotonic() >= self._deadline:
            return answers
        stopped = [n for n in names if not self._processes[n].is_running and not answers[n]]
        for name in stopped:
            self._processes[name].start()
        self._await_start(stopped)
        answers = {name: self._cannot_start.get(name) for name in names}
        asked = [name for name in names if self._processes[name].is_running]
        for name in asked:
            self._processes[name].send(*request)
        limit = min(time.monotonic() + seconds, self._deadline)
        for name in asked:
            try:
                answers[name] = self._processes[name].receive(limit)
            except Failure as failure:
                answers[name] = None if self._was_cut_short(failure) else failure
        return answers

    def _record(self, check, case, status, detail):
        self.outcomes += [Outcome(check.name, case, mode, status, detail) for mode in MODES]

    def _run_check(self, check):
        if missing := list(filter(is_missing, check.needs)):
            return self._record(check, "", NOT_RUN, f"it needs {', '.join(missing)}")
        cases = check.cases
        if callable(cases):
            cases = self._ask([NATIVE], check.seconds, "cases", check.name)[NATIVE]
            if cases is None or isinstance(cases, Failure):
                return self._record(check, "", NOT_RUN, _without_native(cases))
        cases = [case for case in cases if re.search(check.wanted_cases, case)]
        if not cases:
            self._record(check, "", NOT_RUN, f"no case matches {check.wanted_cases!r}")
        for case in cases:
            answers = {}
            for names in [[name] for name in SIDES] if check.is_timing else [SIDES]:
                answers |= self._ask(names, check.seconds, "run", check.name, case)
            for mode in MODES:
                verdict = self._judge(check, answers[NATIVE], answers[mode])
                self.outcomes.append(Outcome(check.name, case, mode, *verdict))

    def _judge(self, check, native, ours):
        if native is None or isinstance(native, Failure):
            return NOT_RUN, _without_native(native)
        if ours is None:
            return NOT_RUN, _TOO_LATE
        if isinstance(ours, Failure):
            return FAILED, str(ours)
        if check.is_timing:
            return PASSED, "", False, (*native, *ours)
        found = comparing.compare(native, ours, check.tolerance)
        if found.differences:
            return FAILED, "\n".join(found.differences[:4])
        if not found.compared:
            return NO_REFERENCE, "native torch refuses it, or does not repeat its own values"
        return PASSED, "", found.is_identical


def _without_native(answer):
    return _TOO_LATE if answer is None else f"native torch failed: {answer}"
