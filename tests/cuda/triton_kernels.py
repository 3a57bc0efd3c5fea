"""Triton reads a kernel's source from its file."""

import triton
import triton.language as tl

BLOCK = 64


@triton.jit
def double_kernel(source, out, length, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < length
    tl.store(out + places, 2 * tl.load(source + places, inside), inside)


def double(x):
    out = x.new_empty(x.shape)
    double_kernel[(triton.cdiv(len(x), BLOCK),)](x, out, len(x), BLOCK)
    return out


CONFIGS = [triton.Config({"BLOCK": size}) for size in (BLOCK, 2 * BLOCK)]
tuned_kernel = triton.autotune(CONFIGS, key=["length"])(double_kernel)


def tuned_double(x):
    out = x.new_empty(x.shape)
    tuned_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))
    return out
