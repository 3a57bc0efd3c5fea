"""What torch asks of a device in C++. `make test-fallback` runs these without the compiled core."""

import copy
import io
import pickle
import threading

import pytest
import torch

from remotedev import RemoteDevice, RemoteError
from remotedev.protocol.toolchain import is_turned_off

from ..conftest import spawned
from ..support import assert_agrees, assert_same

compiled_only = pytest.mark.skipif(is_turned_off(), reason="needs the compiled core")


def in_new_thread(action):
    results = []
    thread = threading.Thread(target=lambda: results.append(action()))
    thread.start()
    thread.join()
    return results[0]


def test_tensors_land_on_the_current_device(dev):
    earlier = torch.accelerator.current_device_index()
    with torch.accelerator.device_index(dev.index):
        assert torch.ones(1, device=dev.type).device == dev
        assert torch.remote.current_device() == dev.index
        assert in_new_thread(torch.remote.current_device) != dev.index
    assert torch.accelerator.current_device_index() == earlier != dev.index


@compiled_only
def test_moves_and_streams_follow_the_current_device(dev):
    with torch.remote.device(dev):
        assert torch.ones(1).to(dev.type).device == torch.tensor([1], device=dev.type).device == dev
        assert torch.accelerator.current_stream().device == dev
    assert torch.accelerator.device_count() == torch.remote.device_count()


def test_a_chosen_device_stays_chosen(dev):
    def choose():
        torch.accelerator.set_device_index(dev.index)
        torch.ones(1, device=RemoteDevice("other")).new_tensor([1]).sum().item()
        with pytest.raises(RemoteError, match=f"there is no device {dev.type}:126"):
            torch.accelerator.set_device_index(126)
        return torch.empty(1, device=dev.type).device

    assert in_new_thread(choose) == dev


def test_backward_on_a_device_that_came_after_the_first_backward(dev):
    x = torch.ones(2, device=dev, requires_grad=True)
    x.sum().backward()
    (x.to(spawned("latecomer")) * 2).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_an_error_in_a_backward_hook(dev):
    x = torch.ones(2, device=dev, requires_grad=True)
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (x * 2).sum().backward()


def test_storages(dev):
    def program(device):
        made = torch.UntypedStorage([1, 2, 3, 4], device=device)
        empty = made.new()
        made.resize_(8)[4:].fill_(7)
        made[0] = 9
        swapped = made.clone()
        swapped.byteswap(torch.int16)
        assert made.device == swapped.device == device
        return made.tolist(), swapped.tolist(), empty.nbytes(), made.resize_(2).tolist()

    assert_agrees(program, dev)


def test_aliases_stay_together_through_a_resize(dev):
    def program(device):
        x = torch.zeros(4, device=device)
        view = x[:2]
        x.resize_(8).zero_()
        torch.save([view, x], file := io.BytesIO())
        results = [view.untyped_storage().nbytes()]
        for one, whole in copy.deepcopy([view, x]), torch.load(io.BytesIO(file.getvalue())):
            one += 1
            results.append(whole)
        return results

    assert_agrees(program, dev)


@compiled_only
def test_pinned_memory(dev):
    staging = torch.empty(6, pin_memory=True).copy_(torch.arange(6.0))
    pinned = [
        x.is_pinned() for x in (staging, staging[3:], torch.ones(2).pin_memory(), torch.ones(2))
    ]
    assert pinned == [True, True, True, False]
    assert_same(staging.to(dev, non_blocking=True), torch.arange(6.0))


@pytest.mark.parametrize("seed", [11, 2**64 - 3])
def test_a_generator_keeps_its_whole_state(dev, seed):
    def program(device):
        first = torch.Generator(device).manual_seed(seed)
        torch.rand(5, device=device, generator=first)
        restored = torch.Generator(device).set_state(first.get_state())
        pickled = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(first))))
        all = first, restored, pickled, first.clone_state(), copy.deepcopy(first)
        assert [each.initial_seed() for each in all] == [seed] * 5
        return [torch.rand(3, device=device, generator=each) for each in all]

    assert_agrees(program, dev)


def test_a_generator_in_a_call(dev):
    generator = torch.Generator(dev).manual_seed(4)
    drawn = dev.run(lambda g: torch.rand(2, generator=g), generator)
    assert_same(drawn, torch.rand(2, generator=torch.Generator().manual_seed(4)))


@compiled_only
def test_streams_and_events_wait_for_the_worker(dev):
    for wait in (
        torch.Stream(dev).synchronize,
        lambda: torch.Stream(dev).record_event().synchronize(),
    ):
        torch.ones(1, device=dev)[torch.tensor([9])]
        with pytest.raises(IndexError):
            wait()
