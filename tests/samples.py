"""Torch's own test data, and the forms in which its samples are given to a device."""

import zlib
from unittest import mock

import torch
from torch.utils._pytree import tree_map

# Importing these would freeze torch.backends' flags for every other test.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal import common_methods_invocations as _operators
    from torch.testing._internal.common_modules import module_db as module_db
    from torch.testing._internal.common_optimizers import optim_db as optim_db

op_db = _operators.op_db
foreach_db = [
    op
    for kind in ("unary", "binary", "pointwise", "reduce", "other")
    for op in getattr(_operators, f"foreach_{kind}_op_db")
]
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def parametrize_with_slice(metafunc, cases, share, always=()):
    """The cases named and one in `share` of the rest, always the same, or all with `--full`."""
    share = 1 if metafunc.config.getoption("--full") else share
    chosen = [n for n in cases if n in always or (share and zlib.crc32(n.encode()) % share == 0)]
    metafunc.parametrize("case", [cases[name] for name in chosen], ids=chosen)


def samples_of(op, dtype, requires_grad):
    """`op.sample_inputs` spends most of its time inspecting the stack."""
    options = {"num_input_tensors": [3]} if op in foreach_db else {}
    torch.manual_seed(0)
    return op.sample_inputs_func(op, "cpu", dtype, requires_grad, **options)


def can_be_restrided(op):
    return "as_strided" not in op.name and "resize" not in op.name


def _moved(value, device, form):
    if isinstance(value, (str, torch.device)) and str(value) == "cpu":
        return torch.device(device)
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach().to(device, copy=True)
    if tensor.layout is torch.strided:
        if form == "strided":
            tensor = torch.stack([tensor, tensor], -1)[..., 1]
        elif form == "conjugate":
            tensor = tensor.conj().clone().conj()
        elif form == "channels last":
            tensor = reordered(tensor)
    return tensor.requires_grad_(value.requires_grad)


def moved(values, device, form="plain"):
    return tree_map(lambda value: _moved(value, device, form), values)


def reordered(tensor):
    """Channels last for images, and transposed for the rest."""
    if tensor.dim() in CHANNELS_LAST:
        return tensor.contiguous(memory_format=CHANNELS_LAST[tensor.dim()])
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def tracked(values):
    return [x for x in values if getattr(x, "requires_grad", False)]
