"""The future of `dev.submit`, whose function runs on the worker with or without a client."""

import contextlib
import threading
from concurrent import futures
from typing import Any

from ..wire.keeping import WatchJob
from . import calls
from .pickling import Packer


class Job(futures.Future[Any]):
    """It stays pending until it ends, because the base class cannot cancel a running future."""

    def __init__(self, reply: calls.CallReply, index: int) -> None:
        super().__init__()
        self._target, self._proxies = reply.target, reply.packer.proxies
        self._handle = reply.adopt(index, self)
        self._modules = [mirror.node(0) for mirror in reply.packer.mirrors]
        reply.bind()
        session = self._target.session
        self._ticket = session.new_ticket()
        session.submit(WatchJob(self._handle, self._ticket.handle))
        threading.Thread(target=self._follow, daemon=True, name="remotedev-job").start()

    def _call(self, method: str) -> Any:
        packer = Packer(self._proxies, self._target, lambda _: None)
        return calls.call(packer, "method", (self, method), {}, watch=False)

    def _follow(self) -> None:
        try:
            # It leaves the reading to others, or it would slow each wait of the program's.
            while not self._ticket.signal.acquire(timeout=0.2):
                self._target.session.check()
            self._refresh_modules()
            was_cancelled, value = self._call("outcome")
        except Exception as error:
            return self.set_exception(error)
        if was_cancelled:
            super().cancel()
            self.set_running_or_notify_cancel()
        else:
            self.set_result(value)

    def _refresh_modules(self) -> None:
        """Their proxies learn of the tensors and modes that the job replaced."""
        while self._modules:
            packer = Packer(self._proxies, self._target, lambda _: None)
            packer.sends_gradients = False
            with contextlib.suppress(RuntimeError):  # Another job has it, and will do this.
                calls.call(packer, "identity", (self._modules.pop(),), {}, watch=False)

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        """Raise KeyboardInterrupt in the job, and wait until it has ended."""
        if not self.done():
            self._call("cancel")
            futures.wait([self])
        return self.cancelled()

    def attachment(self, packer: Packer) -> tuple[Any, ...]:
        packer.require(self._target.session, "a job")
        return "object", self._handle
