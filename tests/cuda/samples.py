"""What each of torch's samples asks of a GPU. Both ends run this, on the same seeded samples."""

import contextlib
import copy
import itertools
import random
import re
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from ..samples import module_db, moved, op_db, reordered, samples_of, tracked
from .observing import count, metadata, recording, work

SAMPLES = 3
NEED_A_REAL_GPU = re.compile(
    # These size their work by what cuSOLVER or cuSPARSE answer, or need a compiler.
    r"linalg|sparse|jiterator|triton|^(lu|qr|svd|cholesky|geqrf|ormqr|pca_|pinverse|logdet"
    r"|triangular_solve|matrix_exp|histogram|repeat_interleave|bincount|unique|nonzero|argwhere"
    r"|masked_select|torch\.ops)"
    # Every sample of these reads a value.
    r"|^(item|allclose|corrcoef|cov|masked_scatter|norm.nuc)$|(?i:ctc_?loss|gaussian_?nll)"
    r"|multi_head_attention_forward|space.tensor_overload"
)
# By name: the dtype, autocast's dtype, and the form of the inputs.
MODES = {
    "float32": (torch.float32, None, "plain"),
    "float16": (torch.float16, None, "plain"),
    "autocast of float32": (torch.float32, torch.float16, "plain"),
    "autocast of float16": (torch.float16, torch.float16, "plain"),
    "strided": (torch.float32, None, "strided"),
    "channels last": (torch.float32, None, "channels last"),
}


def spread(samples):
    return samples[:: max(1, len(samples) // SAMPLES)][:SAMPLES]


def observed(device, action):
    """What it returns, and what it asked. That is None if it read a value, as none is computed."""
    with recording(device) as lines:
        results = action()
    asked = {"results": metadata(results), "work": work(lines, ("kernel", "library"))}
    return results, None if count(lines, "copy down") else asked


def observe(function, inputs, leaves, device, mode):
    """Forward, then backward."""
    _, autocast, form = MODES[mode]
    with (
        torch.autocast(torch.device(device).type, autocast)
        if autocast
        else contextlib.nullcontext()
    ):
        outputs, forward = observed(device, lambda: function(*inputs[0], **inputs[1]))
    roots = [x for x in tracked(tree_leaves(outputs)) if x.layout is torch.strided]
    if not (forward and roots and (leaves := tracked([*tree_leaves(inputs), *leaves]))):
        return forward and [forward, None]
    seeds = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in roots]
    seeds = list(map(reordered, seeds)) if form == "strided" else seeds
    return [
        forward,
        observed(device, lambda: torch.autograd.grad(roots, leaves, seeds, allow_unused=True))[1],
    ]


def operator_programs(index, device, mode):
    op, (dtype, _, form) = op_db[index], MODES[mode]
    with_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")

    def program(sample):
        inputs = moved(((sample.input, *sample.args), sample.kwargs), device, form)
        return observe(op, inputs, [], device, mode)

    return program, list(itertools.islice(samples_of(op, dtype, with_grad), 60))


def module_programs(index, device, mode, training):
    info, (dtype, _, form) = module_db[index], MODES[mode]

    def program(sample):
        made, called = sample.constructor_input, sample.forward_input
        args, kwargs = copy.deepcopy((made.args, made.kwargs))
        module = info.module_cls(*args, **kwargs).to(device, dtype).train(training)
        inputs = moved((called.args, called.kwargs), device, form)
        with torch.set_grad_enabled(training):
            return observe(module, inputs, list(module.parameters()), device, mode)

    options = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": training}
    return program, [x for x in info.module_inputs_func(info, **options) if x.forward_input]


def outcomes(kind, index, device, mode, more, wanted=None):
    """Natively, a sample that torch refuses gives None. `wanted` holds the native outcomes."""
    torch.manual_seed(0)
    programs = operator_programs if kind == "operator" else module_programs
    random.seed(0)
    with mock.patch("torch.cuda.is_available", return_value=False):  # It would add samples.
        program, samples = programs(index, device, mode, *more)
    found = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number, sample in enumerate(spread(samples)):
            if wanted is not None:
                # The second run is the one that follows a plan, rather than waiting for the worker.
                found.append(wanted[number] and [program(sample) for _ in range(2)][1])
                continue
            try:
                found.append([program(sample) for _ in range(2)][1])
            except (
                RuntimeError,
                TypeError,
                ValueError,
                IndexError,
                AssertionError,
                ArithmeticError,
            ):
                found.append(None)
    return found
