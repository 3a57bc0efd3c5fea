"""Puts a question to the device module of a worker."""

import re
from collections.abc import Callable
from typing import Any

from ..tensors import targets
from ..wire.messages import QueryDevice, TuneDevice

_NEVER_CHANGING = re.compile(r"get_device_\w+|is_\w+_supported|cudnn_version")


def query(question: str, device: Any, *arguments: Any) -> Any:
    target = targets.resolve(getattr(device, "idx", device))  # As `torch.cuda.device` has.
    if (question, arguments) in target.answers:
        return target.answers[question, arguments]
    answer = target.session.ask(QueryDevice(str(target.device), question, arguments))
    if _NEVER_CHANGING.fullmatch(question):  # Autocast asks some of these on every step.
        target.answers[question, arguments] = answer
    return answer


def tune(function: str, *arguments: Any, lasts_as: str = "", **options: Any) -> None:
    """Call a function that returns nothing on every open device, without waiting.

    Devices that open later get the last call under each name `lasts_as`.
    """
    if lasts_as:
        targets.tuning[lasts_as] = function, arguments, options
    for target in targets.known():
        if target.is_open:
            target.session.submit(TuneDevice(str(target.device), function, arguments, options))


def asking(question: str) -> Callable[..., Any]:
    """A function that takes only a device."""

    def function(device: Any = None, *, device_index: Any = None) -> Any:
        return query(question, device_index if device is None else device)

    function.__name__ = function.__qualname__ = question
    function.__doc__ = f"As `torch.cuda.{question}`, answered by the worker."
    return function
