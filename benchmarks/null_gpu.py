"""Model steps on a GPU that computes nothing, where all of the time is the host's."""

from functools import partial

import torch

import remotedev
from tests.cuda.null.build import environment
from tests.cuda.observing import there
from tests.cuda.steps import STEPS

from . import programs
from .timing import CORELESS, Row, build_core, on_its_worker, table

STEPS_A_RUN = 4
# A capture permits no upload and no read, and cuDNN's dropout must not be seeded in one.
NOT_REPLAYED = "lstm_language_model", "llama_checkpointed"
# What a step does that no queue can hide. It is also timed without that, on both sides.
UNHIDDEN = {
    "resnet50_float16_with_uploads": "uploads",
    "gpt2_bfloat16": "reads",
    "llama_checkpointed": "reads",
}


def steps(name, device, is_replayed=False, **options):
    step = STEPS[name](device, **options)
    if is_replayed:
        for group in step.optimizer.param_groups if hasattr(step, "optimizer") else ():
            group["capturable"] = True
        step = programs.replayed(step, device)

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
    build_core(dev)
    remotedev.spawn("coreless", threads=1, env=environment() | {"REMOTEDEV_NATIVE": "0"})
    coreless = remotedev.RemoteDevice("coreless/cuda:0")

    def row(title, name, **options):
        makers = {"native": partial(on_its_worker, dev, steps, name, **options)}
        makers["streamed"] = partial(steps, name, dev, **options)
        if not microseconds:
            makers[CORELESS] = partial(steps, name, coreless, **options)
        if not (microseconds or name in NOT_REPLAYED or (name in UNHIDDEN and not options)):
            makers["replayed"] = partial(steps, name, dev, is_replayed=True, **options)
        return Row(title, "native", makers)

    def rows():
        for name in filter(lambda name: only in name, list(STEPS)[:10]):
            yield row(name.replace("_", " "), name)
            if what := UNHIDDEN.get(name):
                yield row(f"the same with no {what}", name, **{what: False})

    for microseconds in 0, 100:
        print(f"\n{STEPS_A_RUN} steps, with kernels of {microseconds} us:\n")
        there(dev, "null:set_kernel_seconds", microseconds / 1e6)
        table(rows(), ["streamed", CORELESS, "replayed"], rounds)
