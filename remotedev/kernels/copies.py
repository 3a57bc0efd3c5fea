"""`copy_` and `.to()`: decides which way values must travel."""

from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..ops.dispatch import generic, kernel_for
from ..ops.operators import Operator
from ..protocol.tensors import disassemble, has_parts
from ..tensors import sparse, targets
from ..tensors.storage import owner_of
from ..tensors.targets import TYPE
from ..transfer import downloads, peer_copies, uploads


def _copy_prediction(args: Any, _: Any) -> Any:
    args[1].expand_as(args[0])
    return args[0]


_copy_on_worker = kernel_for(
    Operator(
        "aten::copy_",
        base="copy_",
        written=(0,),
        overwrites=True,
        returned=(0,),
        predictor=_copy_prediction,
        crosses_devices=True,
    )
)


def _check_distinct_elements(tensor: Tensor) -> None:
    if any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        if tensor.numel():
            raise RuntimeError(
                "unsupported operation: more than one element of the written-to tensor refers to "
                "a single memory location. Please clone() the tensor first."
            )


def copy_(destination: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if targets.thread.meta_target or destination.is_meta:
        return destination
    if not isinstance(source, Tensor):
        return destination.fill_(source)
    if has_parts(destination) or has_parts(source):
        if destination.device.type != TYPE.name:
            return destination.copy_(source.cpu())
        copied: Tensor = generic("aten::copy_")(destination, source.to(destination.device))
        return copied
    if not destination.is_contiguous():
        _check_distinct_elements(destination)
    if source.device.type == TYPE.name and destination.device.type == TYPE.name:
        if owner_of(source).session is owner_of(destination).session:
            _copy_on_worker(destination, source)
            return destination
    if source.device.type != TYPE.name and 0 in source.stride() and source.numel() > 1:
        source.expand_as(destination)  # It raises if they do not fit.
        source = source[tuple(slice(None if step else 1) for step in source.stride())]
    if source.shape != destination.shape:
        if source.device.type != TYPE.name and source.numel() < destination.numel():
            return copy_(destination, source.to(destination.device))
        source = source.expand_as(destination)
    if source.device.type != TYPE.name:
        if (
            non_blocking and source.itemsize < destination.itemsize
        ):  # As on CUDA, it converts there.
            return copy_(destination, source.contiguous().to(destination.device))
        uploads.upload(destination, source)
    elif destination.device.type != TYPE.name:
        downloads.download(destination, source)
    else:
        peer_copies.copy(destination, source, fresh=False)
    return destination


def to_copy(tensor: Tensor, **options: Any) -> Tensor:
    if tensor.device.type == TYPE.name:  # A download is complete when it returns.
        options.pop("non_blocking", None)
    options.pop("pin_memory", None)
    if type(tensor) is not Tensor:  # A subclass may redefine anything, as a lazy parameter does.
        with internals.NoTorchFunction():
            tensor = tensor.data
    device = options.get("device") or tensor.device
    result: Tensor
    if device == tensor.device:
        options.pop("device", None)
        result = generic("aten::_to_copy")(tensor, **options)
    elif has_parts(tensor):
        form, parts = disassemble(tensor)
        moved = [part.to(device) for part in parts[:-1]]
        moved.append(parts[-1].to(device, options.get("dtype")))
        result = sparse.assembled(form, moved)
    elif device.type == TYPE.name == tensor.device.type and _is_elsewhere(tensor, device):
        result = torch.empty_like(tensor, **options)
        peer_copies.copy(result, tensor, fresh=True)
    elif (
        tensor.device.type == TYPE.name
        and device.type not in (TYPE.name, "cpu")
        and options.get("dtype") not in (None, tensor.dtype)
    ):
        result = to_copy(tensor, **options | {"device": tensor.device}).to(device)
    else:
        composite = internals.Key.CompositeExplicitAutograd
        result = internals.call_kernel(internals.to_copy, composite, tensor, **options)
    return result


def _is_elsewhere(tensor: Tensor, device: torch.device) -> bool:
    return owner_of(tensor).session is not targets.resolve(device).session


def foreach_copy_(
    destinations: list[Tensor], sources: list[Tensor], non_blocking: bool = False
) -> None:
    if len({tensor.device for tensor in (*destinations, *sources)}) == 1:
        generic("aten::_foreach_copy_")(destinations, sources)
    else:
        for destination, source in zip(destinations, sources, strict=True):
            destination.copy_(source)
