"""Ultralytics, whose non-maximum suppression gives up after a time by the wall clock."""

import inspect
import math
from typing import Any

from ...protocol.trees import tensors_in
from ...tensors.targets import TYPE
from ..patch import around


@around
def without_time_limit(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    is_remote = any(x.device.type == TYPE.name for x in tensors_in([args, [*kwargs.values()]]))
    if is_remote and "max_time_img" in call.signature.parameters:
        call.arguments["max_time_img"] = math.inf
    return original(*call.args, **call.kwargs)
