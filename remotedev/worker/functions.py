"""Finds what a template's `op` names: a torch operator, or one of the worker's own functions."""

import contextlib
import importlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from ..protocol import internals
from ..protocol.frames import Buffer
from ..protocol.tensors import from_bytes, to_bytes
from . import graphs


def upload(destination: torch.Tensor, data: Buffer) -> None:
    destination.copy_(from_bytes(data, destination.dtype, destination.shape))


def will_overwrite(_: torch.Tensor) -> None:
    """Does nothing, but counts as a whole write, which the chunks after it add up to."""


def grow(tensor: torch.Tensor, nbytes: int) -> None:
    if tensor.untyped_storage().nbytes() < nbytes:
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        whole.set_(tensor.untyped_storage()).resize_(nbytes)


def sparse_mm_reduce(matrix: torch.Tensor, dense: torch.Tensor, reduce: str) -> Any:
    # The kernel keeps what backward needs only if it sees an input that requires a gradient.
    results = internals.sparse_mm_reduce(matrix, dense.detach().requires_grad_(), reduce)
    return tuple(result.detach() for result in results)


def attention_choice(device: str, described: list[Any], *options: Any, **named: Any) -> int:
    query, key, value, mask = (
        item and torch.empty_strided(*item[0], dtype=item[1], device=device, requires_grad=item[2])
        for item in described
    )
    return int(internals.fused_attention_choice(query, key, value, mask, *options, **named))


def has_operator(name: str, module: str | None) -> bool:
    """Whether the op exists here, once the module that defines it on the client is imported."""
    for candidate in (None, module, name.partition("::")[0]):
        with contextlib.suppress(ImportError, NotImplementedError):
            if candidate and candidate != "__main__":
                importlib.import_module(candidate)
            return bool(find(name))
    return False


@lru_cache(maxsize=None)  # noqa: UP033 - bounded by the number of operators
def find(name: str) -> Callable[..., Any]:
    if name in _OWN:
        return _OWN[name]
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    try:
        found = getattr(getattr(torch.ops, namespace), packet)
        # The client asks for any overload when it has a number where the schema wants a tensor.
        return internals.native_callable(
            found if overload == "*" else getattr(found, overload or "default")
        )
    except AttributeError:
        raise NotImplementedError(
            f"the worker, with torch {torch.__version__}, has no operator {name}. Install the "
            "library that defines it there, or define it with dev.run()."
        ) from None


_OWN: dict[str, Callable[..., Any]] = {
    "aten::_local_scalar_dense": torch.Tensor.item,
    "aten::_sparse_mm_reduce_impl": sparse_mm_reduce,
    "upload": upload,
    "download": to_bytes,
    "will_overwrite": will_overwrite,
    "grow": grow,
    "forward": partial(graphs.forward, find),
    "backward": graphs.backward,
}
