"""Lets a `RemoteModule`'s forward pass go without a wait, once its signature is known.

The first call is plain. The worker watches the second, and says if anything but the signature
could shape its results. From then on that reply is reused, and the worker checks it each time.
"""

import weakref
from typing import Any

from ..ops import settings
from ..protocol.tensors import HANDLE_MASK
from ..session.session import Session
from ..wire.messages import Call, CallResults

_MOST_SIGNATURES = 256
_MOST_ARGUMENT_BYTES = 4096
_SEEN, _DOUBTFUL = object(), object()
_known: weakref.WeakKeyDictionary[Session, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _signature(call: Call, mirrors: list[Any]) -> Any:
    """None for a call that is not a plain forward pass."""
    if call.function != "call" or not mirrors or any(gradients for _, _, gradients in call.mirrors):
        return None
    if len(call.arguments) > _MOST_ARGUMENT_BYTES:
        return None
    parts: list[Any] = []
    storages: dict[int, int] = {}
    for kind, *details in call.attachments:
        if kind == "tensor" and details[0][0] is None:
            (_, [(address, layout)]), *rest = details
            shared = storages.setdefault(address & HANDLE_MASK, len(storages))
            parts.append((shared, layout, *rest[:2], rest[3]))
        elif kind in ("module", "device"):
            parts.append(tuple(details))
        else:
            return None
    modes = call.grad_enabled, call.inference, call.autocast, settings.state.version
    return call.arguments, *parts, *modes, *(mirror.version for mirror in mirrors)


def prepare(session: Session, call: Call, mirrors: list[Any]) -> Any:
    """Marks the call as one to watch or to foresee. Returns what `learn` needs."""
    signature = _signature(call, mirrors)
    if signature is None and not _known:
        return None
    known = _known.setdefault(session, {})
    state = known.get(signature)
    if len(known) > _MOST_SIGNATURES:
        known.clear()
    elif signature is None or state is _DOUBTFUL:  # It may change what the others do.
        _known[session] = {k: v for k, v in known.items() if v is _DOUBTFUL}
    elif state is None:
        known[signature] = _SEEN
    elif state is _SEEN:
        call.is_watched = True
    else:
        call.foreseen = state
    return signature


def learn(session: Session, signature: Any, reply: CallResults) -> None:
    effects = (
        reply["moved"],
        reply["changed"],
        reply["gradients"],
        reply["requires_grad"],
        reply["modules"],
    )
    is_plain = not any(effects) and not any(handle for handle, _, _ in reply["storages"])
    is_plain = (
        is_plain and not any(form for form, *_ in reply["tensors"]) and _is_tensors(reply["value"])
    )
    is_known = reply["is_pure"] and is_plain
    _known.setdefault(session, {})[signature] = (
        {**reply, "is_pure": False} if is_known else _DOUBTFUL
    )


def _is_tensors(node: Any) -> bool:
    if not isinstance(node, list):
        return node is None
    tag, *items = node
    items = items[1::2] if tag == "dict" else items
    return tag == "tensor" or (tag in ("list", "tuple", "dict") and all(map(_is_tensors, items)))
