"""Ops that other libraries define. The worker imports the library, if it has it."""

import re
import sys
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from .. import internals
from ..ops.dispatch import generic
from ..protocol.internals import describe_op
from ..protocol.names import OpName, find_op
from ..protocol.trees import tensors_in
from ..session.session import Session
from ..tensors import targets
from ..wire.messages import HasOperator
from . import composites

_libraries: dict[str, torch.library.Library] = {}
modules_of: dict[str, list[str]] = {}  # Where it is known which module defines an op.
_found: weakref.WeakKeyDictionary[Session, dict[str, bool]] = weakref.WeakKeyDictionary()


def _defining_modules(name: str) -> list[str]:
    """Guesses, best first. Torch knows only the file that registered an op, if that."""
    files = re.findall(r"registered at (\S+\.py)", describe_op(name))
    modules = {
        vars(m).get("__file__"): n for n, m in list(sys.modules.items()) if type(m) is type(sys)
    }
    guesses = [*modules_of.get(name, ()), *map(modules.get, files), OpName.of(name).namespace]
    for library in torch.ops.loaded_libraries:
        packages = (modules.get(str(folder / "__init__.py")) for folder in Path(library).parents)
        guesses.append(next(filter(None, packages), None))
    return [guess for guess in dict.fromkeys(guesses) if guess and guess != "__main__"]


def modules_defining(functions: Iterable[Any]) -> list[str]:
    """For the custom ops among the functions that a graph calls."""
    found = (getattr(each, "overloadpacket", each) for each in functions)
    names = filter(None, map(internals.name_of_packet, found))
    return [
        module
        for name in dict.fromkeys(names)
        if OpName.of(name).namespace not in ("aten", "prims")
        for module in _defining_modules(name)
    ]


def _worker_has(name: str, arguments: Any) -> bool:
    devices = (tensor.device for tensor in tensors_in(arguments))
    session = targets.resolve(
        next((d for d in devices if d.type == targets.TYPE.name), None)
    ).session
    known = _found.setdefault(session, {})
    if name not in known:
        known[name] = session.ask(HasOperator(name, _defining_modules(name)))
    return known[name]


def require_on_worker(name: str, arguments: Any) -> None:
    if not _worker_has(name, arguments):
        raise NotImplementedError(
            f"the worker has no operator {name}. Install {OpName.of(name).namespace} there, or "
            "define the operator with dev.run()."
        )


def forwarding(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: fallback(find_op(name), *args, **kwargs)


def fallback(op: Any, *args: Any, **kwargs: Any) -> Any:
    """For ops that had no kernel to register when the backend was."""
    if op.namespace == "c10d":
        name = "nccl" if targets.TYPE.is_cuda else "remote"
        raise NotImplementedError(
            "this process group cannot reach remote tensors. Make it after the first device, "
            f'or with the backend "{name}".'
        )
    if op.namespace != "aten":
        _worker_has(op.name(), [args, list(kwargs.values())])  # If not, the op will say so.
    return generic(op.name())(*args, **kwargs)


def autocasting(name: str) -> Callable[..., Any]:
    """A library's autocast kernel may do anything, so the worker runs it as it is."""

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if composites.can_run_composite(name, args) and not kwargs and _worker_has(name, args):
            return composites.run_composite(name, *args)
        return find_op(name).redispatch(
            keys.remove(internals.Key.AutocastPrivateUse1), *args, **kwargs
        )

    return kernel


def route(definition: Any) -> None:
    """For a `torch.library.custom_op`, whose one Python body may be meant for every device."""
    name, module, _ = internals.custom_op_facts(definition)
    modules_of[name] = [module] if module else []
    if OpName.of(name).namespace in ("streams", "_c10d_functional"):
        return  # Torch's own, which look up this process's streams, events and collectives.

    def kernel(*args: Any, **kwargs: Any) -> Any:
        has_generic_body = internals.custom_op_facts(definition)[2]
        if _worker_has(name, [args, list(kwargs.values())]) or not has_generic_body:
            return generic(name)(*args, **kwargs)
        # The body's own ops stream to the worker, as they would run on a local GPU.
        key = internals.Key.CompositeExplicitAutograd
        return internals.call_kernel(find_op(name), key, *args, **kwargs)

    if name in _libraries:  # It was defined again, as happens in a notebook.
        internals.remove_library(_libraries.pop(name))
    _libraries[name] = torch.library.Library(OpName.of(name).namespace, "FRAGMENT")
    internals.install_kernel(_libraries[name], name, targets.TYPE.key, kernel, False)
