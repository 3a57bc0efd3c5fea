"""Model steps on a GPU that computes nothing, where all of the time is the host's."""

from functools import partial

import torch

import remotedev
from tests.cuda.null.build import environment
from tests.cuda.observing import there
from tests.cuda.steps import STEPS

from . import programs
from .timing import Row, on_its_worker, table

STEPS_A_RUN = 4
# These neither upload nor read a value, and their optimizers keep no count on the CPU.
REPLAYED = "vit_inference_float16", "llama_decoding"


def steps(name, device, is_replayed=False):
    step = STEPS[name](device)
    step = programs.replayed(step, device) if is_replayed else step

    def run():
        for _ in range(STEPS_A_RUN):
            step()
        torch.accelerator.synchronize(device)
        return 0

    run()
    return run


def report(only, rounds):
    remotedev.spawn("null", threads=1, env=environment())
    dev = remotedev.RemoteDevice("null/cuda:0")

    def rows():
        for name in filter(lambda name: only in name, list(STEPS)[:10]):
            makers = {"native": partial(on_its_worker, dev, steps, name)}
            makers["streamed"] = partial(steps, name, dev)
            if name in REPLAYED and not microseconds:
                makers["replayed"] = partial(steps, name, dev, is_replayed=True)
            yield Row(name.replace("_", " "), "native", makers)

    for microseconds in 0, 100:
        print(f"\n{STEPS_A_RUN} steps, with kernels of {microseconds} us:\n")
        there(dev, "null:set_kernel_seconds", microseconds / 1e6)
        table(rows(), ["streamed", "replayed"], rounds)
