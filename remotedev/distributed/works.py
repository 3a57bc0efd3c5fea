"""What a collective returns. Waiting for it is a queued command, so the client goes on."""

import datetime
import time
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from .. import internals
from ..session.session import Session
from ..wire.messages import AwaitCollectives, QueryCollective

_POLL_SECONDS = 0.002


class Joining:
    """For one collective. With the number 0, the worker has waited already."""

    def __init__(self, session: Session, number: int) -> None:
        self._session, self._number = session, number
        if number and internals.backward_pass() != -1:
            # DDP and FSDP never call `wait`, and all ranks must know of a failure before a step.
            internals.after_backward(self.wait)

    def is_completed(self) -> bool:
        return not self._number or self._session.ask(QueryCollective(self._number))

    def wait(self) -> None:
        if number := self._number:
            self._number = 0
            self._session.submit(AwaitCollectives([number]))


class Queued(dist.Work):
    def __init__(self, results: list[Tensor], works: list[Any], kept: Any = None) -> None:
        super().__init__()
        self._results, self._works = results, works
        self._kept = kept  # The worker would wait for the collective before it freed these.

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """As with NCCL, only a timeout makes the client wait."""
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise RuntimeError(
                        f"Operation timed out! A collective took over {timeout.total_seconds():g} "
                        "s, and is still under way. Check that every rank calls it, or wait again."
                    )
                time.sleep(_POLL_SECONDS)
        for work in self._works:
            work.wait()
        self._kept = None
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works) and self.wait()

    is_success = synchronize = block_current_stream = wait  # type: ignore[assignment]

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Any:
        """It is complete, since an op on the results waits for them on the worker."""
        future: Any = torch.futures.Future()
        future.set_result(self._results)
        return future
