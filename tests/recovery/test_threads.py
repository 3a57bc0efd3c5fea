"""A late error belongs to the thread that caused it, and is never lost."""

import io
import logging
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import remotedev

from ..support import assert_same, bad_lookup, python_command

pytestmark = pytest.mark.filterwarnings("ignore:in-place writes")


def in_a_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


@pytest.mark.parametrize("wait", ["read", "synchronize", "run"])
def test_only_its_own_thread_raises_it_and_only_once(dev, wait):
    x = torch.ones(1, device=dev)
    action = {"read": x.item, "synchronize": dev.synchronize, "run": lambda: dev.run(int)}[wait]
    bad_lookup(dev)
    x += 10
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: [x.add_(1), action()]).result()
    with pytest.raises(IndexError):
        action()
    action()
    assert x.item() == 2


def test_bad_requests_fail_no_good_ones(dev):
    table, served = nn.Embedding(10, 2).to(dev).requires_grad_(False), torch.zeros((), device=dev)

    def serve(number):
        answer = table(torch.tensor([99 if number % 5 == 0 else 1]).to(dev)) * 2
        served.add_(1)
        return answer.cpu()

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(serve, number) for number in range(100)]
    assert [bool(each.exception()) for each in futures] == [n % 5 == 0 for n in range(100)]
    assert served.item() == 80


def test_a_thread_that_uses_a_failed_tensor_raises_for_the_one_that_made_it(dev):
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(IndexError):
            pool.submit(bad_lookup, dev).result().cpu()
        assert pool.submit(lambda: torch.ones(1, device=dev).item()).result() == 1


def test_a_thread_that_lost_a_write_raises_it_too(dev):
    x = torch.zeros(1, device=dev)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(IndexError):
            pool.submit(lambda: [bad_lookup(dev), x.add_(1)][0]).result().cpu()
        assert isinstance(pool.submit(x.item).exception(), IndexError)


def test_a_thread_that_ends_is_rolled_back_and_close_raises_its_error():
    with pytest.raises(IndexError, match="aten::embedding"), remotedev.spawn("closing"):
        dev = remotedev.RemoteDevice("closing")
        weight = nn.Parameter(torch.ones(1, device=dev))
        optimizer = torch.optim.Adam([weight])

        def train():
            (weight * bad_lookup(dev)).sum().backward()
            optimizer.step()

        with pytest.warns(RuntimeWarning, match="a thread ended without raising its IndexError"):
            in_a_thread(train), dev.synchronize()
        seen = weight.item(), weight.grad, dict(optimizer.state)
    assert seen == (1, None, {})


def test_a_capture_records_only_its_own_thread(dev, other):
    steps, requests, seen = torch.zeros((), device=dev), torch.zeros((), device=dev), []

    def serve():
        torch.ones(1, device=other)
        seen.extend([requests.add_(1).item(), torch.remote.is_current_stream_capturing()])

    with torch.remote.device(dev), torch.remote.graph(graph := torch.remote.Graph()):
        steps += 1
        in_a_thread(serve)
    for _ in range(3):
        graph.replay()
    assert (steps.item(), requests.item(), seen) == (3, 1, [1, False])


def test_logging_does_not_use_it_up(dev, capsys):
    (log := logging.Logger("training")).addHandler(logging.StreamHandler(io.StringIO()))
    weight = nn.Parameter(torch.ones(1, device=dev))
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], 1.0)
    bad_lookup(dev)
    log.info("weight %.3f", weight.detach()[0])
    assert "IndexError" in capsys.readouterr().err
    with pytest.raises(IndexError):
        optimizer.step()
    optimizer.step()
    assert weight.item() == 0


UNASKED = {
    "cholesky": lambda x: torch.linalg.cholesky(x),
    "inverse": lambda x: torch.linalg.inv(x),
    "a shape": lambda x: x.nonzero(),
    "a question": lambda x: torch.tensor(torch.remote.memory_allocated(x.device) > 0),
}


@pytest.mark.parametrize("name", UNASKED)
def test_a_wait_that_the_program_did_not_ask_for_does_not_use_it_up(dev, name):
    x = torch.eye(2, device=dev)
    expected, failed = UNASKED[name](x), bad_lookup(dev)
    result = UNASKED[name](x)
    torch.linalg.cholesky(failed.view(2, 2))
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.cholesky(-x)
    with pytest.raises(IndexError):
        dev.synchronize()
    assert_same(result, expected)


def test_at_exit_it_fails_the_program_and_spares_its_files(tmp_path):
    script = """
        remotedev.spawn("w", threads=1)
        dev = RemoteDevice("w")
        (unflushed := open("log", "w")).write("kept")
        big = torch.ones(4000, 4000, device=dev)
        torch.ones(3).to(dev)[torch.tensor([7]).to(dev)]
        for _ in range(100):  # Far more than the exit waits for.
            big @ big
    """
    done = subprocess.run(python_command(script), cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, (tmp_path / "log").read_text()) == (1, "kept")
    assert "never raised: IndexError" in done.stderr


def test_a_pool_thread_that_never_waits_does_not_stay_behind(dev):
    count, failed = torch.zeros((), device=dev), []

    def task(number):
        result = bad_lookup(dev) if number == 1 else torch.ones(1, device=dev)
        count.add_(1)
        return result.sum() + count

    with ThreadPoolExecutor(1) as pool:
        for number in range(5):
            try:
                pool.submit(task, number).result().item()
            except IndexError:
                failed.append(number)
    assert (failed, count.item()) == ([1, 2], 3)
