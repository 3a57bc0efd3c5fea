"""Runs torch's own operator samples. They are made on the CPU from a seed, so all sides agree."""

import functools
import importlib
import itertools
import random
import re
import sys
import types
import unittest
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

from .comparing import Refused, metadata_of
from .requirements import is_missing

# These compile CUDA code in the calling process, or are private entry points with scratch results.
_LEFT_OUT = re.compile(r"jiterator|cutedsl|triton|^torch\.ops")
_UNINITIALIZED = re.compile(r"empty|^resize")
# Their other results are workspace, which only the backward op may read.
_FIRST_RESULT_ONLY = re.compile(r"native_batch_norm|_batch_norm_with_update")


def _without_a_gpu():
    """Torch would add samples for a GPU that it finds, and the sides find different ones."""
    return mock.patch("torch.cuda.is_available", return_value=False)


@functools.cache
def _samples_module():
    if is_missing("expecttest"):  # Torch's test data imports it only for a base class.
        sys.modules["expecttest"] = types.ModuleType("expecttest")
        vars(sys.modules["expecttest"]).update(TestCase=unittest.TestCase, ACCEPT=False)
    with _without_a_gpu():
        return importlib.import_module("tests.samples")


@functools.cache
def _operators():
    return {op.full_name: op for op in _samples_module().op_db}


def names(side, dtype, form="plain"):
    operators, samples = _operators(), _samples_module()
    if side.is_null:
        from ..cuda.samples import NEED_A_REAL_GPU

        operators = {name: op for name, op in operators.items() if not NEED_A_REAL_GPU.search(name)}
    return [
        name
        for name, op in operators.items()
        if op.supports_dtype(dtype, side.hardware) and not _LEFT_OUT.search(name)
        if form == "plain" or samples.can_be_restrided(op)
    ]


def _spread_of_samples(op, dtype, with_grad, count):
    random.seed(0)
    importlib.import_module("numpy").random.seed(0)
    with _without_a_gpu():
        samples = list(itertools.islice(_samples_module().samples_of(op, dtype, with_grad), 30))
    return samples[:: max(1, len(samples) // count)][:count]


def _forward_and_backward(side, op, sample, form, autocast):
    samples = _samples_module()
    inputs = samples.moved((sample.input, sample.args, sample.kwargs), side.device, form)
    first, args, kwargs = inputs
    args = sample.args if op.name == "tensor_split" else args  # Its indices stay on the CPU.
    torch.manual_seed(0)
    with torch.autocast(side.type, side.half, enabled=autocast):
        outputs = tree_leaves(op(first, *args, **kwargs))
    outputs = outputs[:1] if _FIRST_RESULT_ONLY.search(op.name) else outputs
    if _UNINITIALIZED.search(op.name):
        return [metadata_of(x, side) for x in outputs]
    roots = [x for x in samples.tracked(outputs) if x.layout is torch.strided]
    gradients = ()
    if roots and (leaves := samples.tracked(tree_leaves(inputs))):
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(x.shape, generator=generator).to(x.dtype).to(x.device) for x in roots]
        gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
    side.module.synchronize()  # A late error belongs to this sample.
    return tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, [outputs, gradients, first])


def results(side, name, dtype, form="plain", autocast=False, count=3):
    op, found = _operators()[name], {}
    with_grad = op.supports_autograd and dtype.is_floating_point
    with_grad = with_grad and dtype in op.supported_backward_dtypes(side.hardware)
    for number, sample in enumerate(_spread_of_samples(op, dtype, with_grad, count)):
        try:
            result = _forward_and_backward(side, op, sample, form, autocast)
        except Exception as error:  # It is a difference if only remotedev raises.
            result = Refused(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
        found[f"sample {number}"] = result
    return found
