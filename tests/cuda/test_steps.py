"""A warm step through remotedev asks of the GPU what the same step asks natively."""

import sys

import pytest
import torch
import torch.nn.functional as F

import remotedev
from remotedev import RemoteDevice

from . import steps
from .null.build import environment
from .observing import count, difference, recording, there, work


@pytest.mark.parametrize("name", steps.STEPS)
def test_step(gpu, name):
    native, ours = there(gpu, "steps:measure", name, "cuda:0"), steps.measure(name, gpu)
    assert native["work"]
    assert not difference(native["work"], ours["work"])
    assert ours["syncs"] <= native["syncs"]
    # T5's peak is where three gradients of one large weight are summed, which takes us a copy.
    assert ours["peak"] <= (1.03 if name.startswith("t5") else 1.02) * native["peak"]


def train_resnet50(device):
    from torchvision.models import resnet50

    model = resnet50().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        inputs, labels = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
        with recording(device) as lines:
            optimizer.zero_grad()
            outputs = model(inputs.to(device))
            loss = F.cross_entropy(outputs, labels.to(device))
            loss.backward()
            optimizer.step()
            outputs.to("cpu")
    return work(lines), count(lines, "sync")


def test_the_readmes_example_over_ssh(sshd):
    options = {"python": sys.executable, "ssh_options": sshd.options, "timeout": 300}
    with remotedev.connect("gpubox", "ssh://testbox", env=environment(), **options):
        dev = RemoteDevice("gpubox/cuda:0")
        native_work, native_syncs = there(dev, "test_steps:train_resnet50", "cuda:0")
        our_work, our_syncs = train_resnet50(dev)
    assert our_work == native_work
    assert our_syncs == 2 < native_syncs  # The download's, and none for uploads.
