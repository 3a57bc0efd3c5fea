"""One random stream per device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from remotedev import DataParallel

from ..support import assert_agrees, assert_same, counting, run_script


def test_a_cpu_worker_draws_the_local_stream(linked):
    def draws(device):
        ones = torch.ones(50, device=device)
        dropped = F.dropout(ones.bfloat16() * 3, 0.3)
        return (
            torch.randn(5, device=device),
            torch.randperm(9, device=device),
            dropped,
            torch.rand_like(ones),
        )

    assert_agrees(draws, linked, rtol=0, atol=0)


def test_streams_are_independent(dev, other):
    torch.manual_seed(3)
    assert_same(torch.rand(4, device=dev), first := torch.rand(4, device=other))
    assert_same(torch.rand(4), first)


@pytest.mark.slow
def test_a_seed_set_before_the_device_existed():
    run_script("""
        torch.manual_seed(5)
        local = torch.rand(3)
        remotedev.spawn("w")
        assert torch.equal(torch.rand(3, device=RemoteDevice("w")).cpu(), local)
    """)


@pytest.mark.slow
def test_unseeded_workers_draw_differently():
    run_script("""
        devices = ["cpu", *(RemoteDevice(remotedev.spawn(name).name) for name in "ab")]
        assert len({torch.rand(1, dtype=torch.double, device=each).item() for each in devices}) == 3
    """)


def test_a_seed_reaches_the_cpu_beside_an_accelerator(accelerator):
    torch.manual_seed(3)
    assert_same(accelerator.run(lambda: torch.rand(2).tolist()), torch.rand(2).tolist())
    following = accelerator.run(lambda x: (x * torch.rand(2)).tolist(), torch.ones(2))
    assert_same(following, torch.rand(2).tolist())


def test_seeded_replicas_drop_different_units_and_repeat(dev, other):
    model, masks = DataParallel(torch.nn.Dropout(), [dev, other]), []
    for _ in range(2):
        torch.manual_seed(0)
        masks.append(torch.cat([model(torch.ones(2, 64)) for _ in range(2)]).cpu())
    assert len(masks[0].unique(dim=0)) == 4
    assert_same(*masks)


def test_state_is_saved_and_restored(dev):
    state = torch.remote.get_rng_state(dev)
    with torch.random.fork_rng([dev], device_type=dev.type):
        forked = torch.rand(3, device=dev)
    assert_same(torch.rand(3, device=dev), forked)
    torch.remote.set_rng_state(state, dev)
    assert_same(torch.rand(3, device=dev), forked)


def test_generators(dev):
    def program(device):
        generator = torch.Generator(device=device).manual_seed(5)
        first = torch.randn(3, device=device, generator=generator)
        twin = copy.deepcopy(generator)
        later = [torch.empty_like(first).normal_(generator=each) for each in (generator, twin)]
        return first, later, torch.rand(3, device=device), generator.initial_seed()

    assert_agrees(program, dev)
    assert isinstance(torch.Generator(dev), torch.Generator)
    with pytest.raises(RuntimeError, match=f"Expected a '{dev.type}' device type for generator"):
        torch.rand(1, device=dev, generator=torch.Generator())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(dev, reentrant):
    x = torch.ones(64, device=dev, requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert_same(x.grad, y)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_its_draws_without_waiting(dev, reentrant):
    for _ in range(2):
        x = torch.ones(50, device=dev, requires_grad=True)
        with counting(dev) as grown:
            y = checkpoint(torch.nn.Dropout(), x, use_reentrant=reentrant)
            between = torch.rand(3, device=dev)
            y.sum().backward()
    assert grown["round_trips"] == 0
    assert torch.equal(x.grad, y)
    assert not torch.equal(between, torch.rand(3, device=dev))


def test_generators_share_a_state_after_graphsafe_set_state(dev):
    generator = torch.Generator(dev).manual_seed(1)
    saved = generator.clone_state()
    first, second = (torch.rand(4, device=dev, generator=generator).tolist() for _ in range(2))
    generator.graphsafe_set_state(saved)
    assert torch.rand(4, device=dev, generator=generator).tolist() == first
    assert torch.rand(4, device=dev, generator=saved).tolist() == second
