"""Puts a question to the device module of a worker."""

from collections.abc import Callable
from typing import Any

from ...tensors import targets
from ...wire.messages import QueryDevice


def query(question: str, device: Any, *arguments: Any) -> Any:
    target = targets.resolve(device)
    return target.session.ask(QueryDevice(str(target.device), question, arguments))


def asking(question: str) -> Callable[..., Any]:
    """A function that takes only a device."""

    def function(device: Any = None, *, device_index: Any = None) -> Any:
        return query(question, device_index if device is None else device)

    function.__name__ = function.__qualname__ = question
    function.__doc__ = f"As `torch.cuda.{question}`, answered by the worker."
    return function
