"""A worker whose device is not its CPU. Without a GPU, a remote device of its own stands in."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend

from remotedev import RemoteDevice, RemoteModule, WorkerLost

from .. import models
from ..support import assert_agrees, assert_same, counting, tied_net, train
from ..tensors.test_tensors import PROGRAMS, sparse_gradients, sparse_program
from .test_kernels import gradients, recurrent

LOOSE = {"rtol": 2e-3, "atol": 2e-3}


@pytest.mark.parametrize("make", [models.conv_net, models.transformer])
def test_training(accelerator, make):
    assert_agrees(lambda device: models.losses(make, device, 5), accelerator, **LOOSE)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_agrees(accelerator, name):
    assert_agrees(lambda device: PROGRAMS[name](torch.randn(3, 4).to(device)), accelerator, **LOOSE)


@pytest.mark.parametrize("program", [sparse_program, sparse_gradients])
def test_sparse(accelerator, program):
    assert_agrees(program, accelerator, **LOOSE)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(accelerator, kind):
    def program(device):
        layer, x = recurrent(kind, device)
        out = layer(nn.utils.rnn.pack_padded_sequence(x, [4, 2], batch_first=True))[0].data
        return out, gradients([out, layer(x)[0]], [x, *layer.parameters()])

    assert_agrees(program, accelerator, **LOOSE)


def test_tensors_really_are_on_the_device(accelerator):
    x = torch.ones(2).to(accelerator)
    made = [x, x + 1, x.nonzero(), torch.zeros(1, device=accelerator), x.to_sparse()]
    assert accelerator.run(lambda *all: {t.device for t in all}, *made) == {accelerator.device}


def test_one_worker_serves_several_devices(accelerator):
    cpu = RemoteDevice(accelerator.worker)
    x = torch.ones(100_000, device=accelerator, requires_grad=True)
    with counting(cpu) as grown:
        (x.to(cpu) * 2).sum().backward()
    assert grown["bytes_sent"] < 10_000
    assert x.grad[0].item() == 2
    assert accelerator.run(lambda t: t.cpu(), x).device == cpu


def test_random_state(accelerator):
    def draw():
        torch.manual_seed(1)
        generator = torch.Generator(accelerator).manual_seed(1)
        return F.dropout(torch.ones(9, device=accelerator)), torch.rand(
            3, device=accelerator, generator=generator
        )

    assert_same(draw(), draw())


@pytest.mark.parametrize("form", ["module", "created", "compiled"])
def test_proxies(accelerator, form):
    expected, model = train(tied_net().eval(), "cpu"), tied_net().eval()
    if form == "compiled":
        torch.compiler.reset()
        forward = torch.compile(model.to(accelerator), backend="remote")
    else:
        made = (
            RemoteModule(model, accelerator) if form == "module" else accelerator.create(tied_net)
        )
        forward = model = made.eval()
    assert_same(train(model, accelerator, forward=forward), expected, **LOOSE)


@pytest.mark.gpu
def test_a_device_side_assert_loses_the_worker():
    import remotedev

    with remotedev.spawn("doomed"):
        x = torch.ones(2, device=RemoteDevice("doomed/cuda:0"))
        with pytest.raises(WorkerLost, match="ruined its device context"):
            x[torch.tensor([9])].cpu()


FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", FUSED)
@pytest.mark.parametrize("masked", [False, True])
def test_each_cuda_attention_kernel_trains(kernel, masked):
    import remotedev

    def program(device):
        dtype = torch.float32 if device.type == "cpu" else torch.float16
        q = torch.randn(2, 4, 37, 64).to(device, dtype).requires_grad_()
        mask = torch.ones(37, 37).tril().bool().to(device) if masked else None
        with torch.nn.attention.sdpa_kernel([kernel, SDPBackend.MATH]):
            out = F.scaled_dot_product_attention(q, q, q, mask)
        return out.float(), gradients([out], q)[0].float()

    remotedev.spawn("gpu")
    assert_agrees(program, RemoteDevice("gpu/cuda:0"), rtol=3e-2, atol=3e-2)
