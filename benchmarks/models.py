"""Pretrained models over the home link. Each gives the plain way's cost, and then the better's."""

import tempfile
from contextlib import contextmanager

import torch

import remotedev

from . import home_link, programs


@contextmanager
def new_machine(link, **env):
    """A worker that has no weights, in our cache or in the hub's."""
    with tempfile.TemporaryDirectory() as folder:
        with home_link.connected(link, cache=folder, env={"HF_HUB_CACHE": folder} | env):
            yield remotedev.RemoteDevice("home")


def hub_weights(link, load=programs.language_model):
    for is_offline in "1", "0":
        model = load()
        with new_machine(link, HF_HUB_OFFLINE=is_offline):
            yield home_link.cost(model.to)


def generation(link, load=programs.language_model, tokens=48):
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}
    with new_machine(link) as dev:
        model, prompt = load().to(dev), torch.arange(100, 108)[None].to(dev)

        def run(processors):
            model.generate(prompt, logits_processor=processors, **options).tolist()

        run([])
        # A processor of the program's own makes `generate` wait for each token.
        for processors in [lambda _, scores: scores], []:
            yield home_link.cost(lambda _: run(processors))  # noqa: B023
