"""The process-wide settings that change what loading gives, as plain data."""

import contextlib
import importlib
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

_VARIABLES = {
    "PIL.Image": "MAX_IMAGE_PIXELS WARN_POSSIBLE_FORMATS",
    "PIL.ImageFile": "LOAD_TRUNCATED_IMAGES MAXBLOCK SAFEBLOCK",
    "PIL.PngImagePlugin": "MAX_TEXT_CHUNK MAX_TEXT_MEMORY",
    "PIL.GifImagePlugin": "LOADING_STRATEGY",
    "PIL.TiffImagePlugin": "READ_LIBTIFF WRITE_LIBTIFF",
    "PIL.BmpImagePlugin": "USE_RAW_ALPHA",
    "torchvision": "_image_backend _video_backend",
    "torchvision.tv_tensors._torch_function_helpers": "_TORCHFUNCTION_SUBCLASS",
}
Settings = dict[str, Any]


def current() -> Settings:
    loaded = sys.modules
    variables = [
        (module, name, int(value) if isinstance(value, int) and type(value) is not bool else value)
        for module, names in _VARIABLES.items()
        for name, value in (vars(loaded[module]).items() if module in loaded else ())
        if name in names.split()
    ]
    filters = [
        (action, _text(message), (kind.__module__, kind.__qualname__), _text(module), line)
        for action, message, kinds, module, line in warnings.filters
        for kind in (kinds if isinstance(kinds, tuple) else [kinds])
    ]
    return {
        "variables": variables,
        "filters": filters,
        "numpy": loaded["numpy"].geterr() if "numpy" in loaded else None,
        "csv": loaded["csv"].field_size_limit() if "csv" in loaded else None,
    }


def _text(pattern: Any) -> str:
    return (
        re.escape(pattern) + r"\Z" if isinstance(pattern, str) else getattr(pattern, "pattern", "")
    )


def _kinds(base: type[Warning]) -> Iterator[type[Warning]]:
    yield base
    for kind in base.__subclasses__():
        yield from _kinds(kind)


def _module(name: str) -> Any:
    with contextlib.suppress(ImportError):
        return importlib.import_module(name)


@contextlib.contextmanager
def applied(settings: Settings) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, variable, value in settings["variables"]:
            # Pillow's parts load at first use. A library that is not in use would be slow to load.
            module = (
                _module(name)
                if name.partition(".")[0] in sys.modules or name[:3] == "PIL"
                else None
            )
            if hasattr(module, variable):
                stack.callback(setattr, module, variable, getattr(module, variable))
                setattr(module, variable, value)
        if settings["numpy"] and (numpy := _module("numpy")):
            stack.enter_context(numpy.errstate(**settings["numpy"]))
        if settings["csv"]:
            limit = _module("csv").field_size_limit
            stack.callback(limit, limit(settings["csv"]))
        stack.enter_context(warnings.catch_warnings())
        warnings.resetwarnings()
        kinds: dict[tuple[str, str], list[type[Warning]]] = {}
        for kind in _kinds(Warning):  # Each copy of a data set brings its own classes.
            kinds.setdefault((kind.__module__, kind.__qualname__), []).append(kind)
        for action, message, name, module, line in settings["filters"]:
            for kind in kinds.get(tuple(name), ()):
                warnings.filterwarnings(action, message, kind, module, line, append=True)
        yield
