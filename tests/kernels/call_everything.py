"""Calls torch's functions on remote tensors, and prints each name first. Arguments: first, step.

Any outcome will do except the death of this process.
"""

import contextlib
import io
import itertools
import os
import random
import re
import sys
import warnings

import torch

import remotedev

# These act on the process rather than on a tensor.
NOT_FOR_TENSORS = re.compile(
    r"set_(?!$)|use_|manual_seed|compile|fork|wait|import_ir|init_num|autocast_|thread_safe|typename"
    r"|PyTorchFile"
)
FRAGILE = "_thnn_differentiable"  # Nonsense crashes these with CPU tensors too.
DTYPES = [torch.float32] * 4 + [torch.int64, torch.uint8, torch.int8, torch.bool, torch.float16]


def public(owner):
    names = [name for name in dir(owner) if not name.startswith("_")]
    protocols = "array dlpack dlpack_device cuda_array_interface deepcopy reduce getitem setitem"
    return names + [f"__{name}__" for name in protocols.split() if hasattr(owner, f"__{name}__")]


def python_calls(owner, name, subject):
    """`subject` turns a tensor into the first argument."""

    def call(new, _):
        for count, rest in itertools.product(range(3), [(), (1,), (0, 1), (torch.float32,)]):
            first = subject(new(torch.float32, [2, 2]))
            found = getattr(owner or first, name)
            others = [subject(new(torch.float32, [2, 2])) for _ in range(count)]
            yield lambda: found(*[first] * bool(owner), *others, *rest)  # noqa: B023

    return call


def value_for(kind, new, chance, dtype, shape):
    if kind.startswith("Optional["):
        return None if chance.random() < 0.5 else value_for(kind[9:-1], new, chance, dtype, shape)
    if kind.startswith("List["):
        return [value_for(kind[5:-1], new, chance, dtype, shape) for _ in shape]
    if kind == "Tensor":
        if chance.random() < 0.3:
            dtype, shape = chance.choice(DTYPES), chance.choice([[], [2], shape])
        return new(dtype, shape)
    return {"int": chance.choice([1, 2]), "float": 0.5, "number": 1, "str": "none"}.get(kind, False)


def schema_calls(name):
    """For a composite op, whose C++ runs on the client."""
    packet, _, overload = name.partition(".")
    schema = torch._C._get_schema(packet, overload)
    namespace, _, packet = packet.partition("::")

    def call(new, chance):
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        for dtype, shape in itertools.product(DTYPES[3:6], ([2], [2, 2], [2, 2, 2])):
            given = {
                each.name: value_for(str(each.type), new, chance, dtype, shape)
                for each in schema.arguments
                if not each.has_default_value()
            }
            yield lambda: op(**given)  # noqa: B023

    return call


def everything():
    for owner in torch, torch.special, torch.linalg, torch.fft, torch.accelerator:
        for name in public(owner):
            if callable(getattr(owner, name)) and not NOT_FOR_TENSORS.match(name):
                yield f"{owner.__name__}.{name}", python_calls(owner, name, lambda x: x)
    subjects = {
        torch.Tensor: lambda x: x,
        torch.UntypedStorage: torch.Tensor.untyped_storage,
        torch.TypedStorage: torch.Tensor.storage,
    }
    for kind, subject in subjects.items():
        for name in public(kind):
            yield f"{kind.__name__}.{name}", python_calls(None, name, subject)
    composites = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    for name in sorted(composites):
        if name.startswith(("aten::", "quantized::", "_quantized::")) and FRAGILE not in name:
            yield name, schema_calls(name)


def main(first, step):
    warnings.simplefilter("ignore")
    names = os.fdopen(os.dup(1), "w", buffering=1)
    sys.stdout = io.StringIO()

    def new(dtype, shape):
        return torch.ones(shape, dtype=dtype, device=dev)

    for number, (name, calls) in list(enumerate(everything()))[first::step]:
        remotedev.spawn("w", threads=1)  # Nonsense may kill a worker, as it would local torch.
        dev = remotedev.RemoteDevice("w")
        print(number, name, file=names)
        with contextlib.suppress(Exception):
            for call in calls(new, random.Random(name)):
                with contextlib.suppress(Exception):
                    call()
        with contextlib.suppress(Exception):
            dev.synchronize()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
