"""Routes `torch.library.custom_op`s whose one Python body is meant for every device."""

import weakref
from typing import Any

import torch

from .. import internals
from ..ops.dispatch import generic
from ..protocol.names import OpName, find_op
from ..protocol.tensors import tensors_in
from ..session.session import Session
from ..tensors import targets
from ..wire.messages import HasOperator

_libraries: dict[str, torch.library.Library] = {}
_found: weakref.WeakKeyDictionary[Session, dict[str, bool]] = weakref.WeakKeyDictionary()


def route(definition: Any) -> None:
    name = internals.custom_op_facts(definition)[0]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        _, module, has_generic_body = internals.custom_op_facts(definition)
        devices = (tensor.device for tensor in tensors_in([args, list(kwargs.values())]))
        session = targets.resolve(
            next((d for d in devices if d.type == targets.TYPE), None)
        ).session
        known = _found.setdefault(session, {})
        if name not in known:
            known[name] = session.ask(HasOperator(name, module))
        if known[name] or not has_generic_body:
            return generic(name)(*args, **kwargs)
        # The body's own ops stream to the worker, as they would run on a local GPU.
        key = internals.Key.CompositeExplicitAutograd
        return internals.call_kernel(find_op(name), key, *args, **kwargs)

    if name in _libraries:  # It was defined again, as happens in a notebook.
        internals.remove_library(_libraries.pop(name))
    _libraries[name] = torch.library.Library(OpName.of(name).namespace, "FRAGMENT")
    internals.install_kernel(_libraries[name], name, "PrivateUse1", kernel, False)
