"""The "remote" backend: a process for each rank, and real workers."""

import contextlib
import re
import socket
import sys

import psutil
import pytest
import torch

from remotedev.tensors import targets
from remotedev.wire.messages import OpenGroup

from .. import servers
from ..cuda_mode.test_as_cuda import RUN, script_at
from ..support import ROOT, free_port, require, run_command, running
from . import sharding


@contextlib.contextmanager
def started(folder, specs, *names, prefix=(), environments=None, as_cuda=False):
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, spec in enumerate(specs):
            words = [str(rank), str(len(specs)), folder / "store", spec, *names]
            python = [*RUN, f"{spec}/cpu"] if as_cuda else [sys.executable]
            command = [*prefix, *python, "-m", "tests.distributed.ranks", *words]
            options = {"cwd": ROOT, "env": environments and environments[rank]}
            ranks.append(stack.enter_context(running(command, **options)))
        yield ranks


def outputs_of(ranks):
    results = [rank.communicate(timeout=200) for rank in ranks]
    assert not any(rank.returncode for rank in ranks), "\n".join(errors for _, errors in results)
    assert not any(re.search("Time stats|unwaited", errors) for _, errors in results), results
    return [output.strip() for output, _ in results]


@pytest.mark.slow
def test_collectives_training_and_failures(tmp_path):
    names = "collectives", "sparse", "receives_at_a_barrier", "training", "overlap", "on_gloo"
    names += "receives_as_posted", "failures", "ports", "death"
    with started(tmp_path, ["a", "b", "c"], *names) as ranks:
        assert outputs_of(ranks) == ["127.0.0.1"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("as_cuda", [False, True])
@pytest.mark.sliced
def test_models_that_are_split_between_ranks(tmp_path, as_cuda):
    with started(tmp_path, ["a", "b"], *sharding.CASES, as_cuda=as_cuda) as ranks:
        assert outputs_of(ranks) == ["", ""]


def test_a_forming_group_tells_a_caller_nothing_without_its_secret(dev):
    session = targets.resolve(dev).session
    endpoint = session.answer(ticket := session.request(OpenGroup(True, 30.0)))
    for password, answer in ("guess", ""), (endpoint["password"], endpoint["token"]):
        with socket.create_connection(("127.0.0.1", endpoint["port"])) as line:
            line.sendall(password.encode())
            assert line.recv(64).decode() == answer
    del ticket  # The group closes with it.


@pytest.mark.gpu
def test_on_nccl(tmp_path):
    require(torch.cuda.device_count() > 1, "two GPUs")
    with started(tmp_path, ["a/cuda:0", "b/cuda:1"], "collectives", "training") as ranks:
        assert outputs_of(ranks) == ["", ""]


@pytest.fixture
def cluster(tmp_path):
    """A laptop, and two machines that it reaches by ssh."""
    with servers.hosts(3) as (laptop, *boxes), contextlib.ExitStack() as stack:
        environments = []
        for box in boxes:
            (folder := tmp_path / box.address).mkdir()
            environments.append(
                stack.enter_context(servers.sshd(folder, box.address, box.prefix)).environment
            )
        specs = [f"ssh://testbox?python={sys.executable}"] * 2
        options = {"prefix": laptop.prefix, "environments": environments}
        yield boxes, lambda *names: started(tmp_path, specs, *names, **options)


def part(boxes):
    """They lose each other, and both still reach the laptop."""
    for box, other in boxes, boxes[::-1]:
        words = f"ip neigh replace {other.address} lladdr 02:00:00:00:00:01 dev wire"
        run_command([*box.prefix, *words.split()])


def when_ready(ranks, action):
    for rank in ranks:
        assert rank.stdout.readline() == "ready\n", rank.stderr.read()
    action()
    for rank in ranks:
        print(file=rank.stdin, flush=True)


@pytest.mark.slow
def test_across_machines_until_they_lose_each_other(cluster):
    boxes, start = cluster

    def drop_a_clients_link():
        (ssh,) = [
            child for child in psutil.Process(ranks[0].pid).children() if child.name() == "ssh"
        ]
        ssh.kill()

    with start("collectives", "training", "delayed", "ports", "cut_off") as ranks:
        when_ready(ranks, drop_a_clients_link)
        assert [rank.stdout.readline().strip() for rank in ranks] == [b.address for b in boxes]
        when_ready(ranks, lambda: part(boxes))
        assert outputs_of(ranks) == ["", ""]


@pytest.mark.slow
def test_workers_that_cannot_meet_say_what_was_tried(cluster):
    boxes, start = cluster
    part(boxes)
    with start("ports") as ranks:
        for rank in ranks:
            errors = rank.communicate(timeout=60)[1]
            assert f"Addresses tried: {boxes[0].address} from" in errors
            assert "firewall" in errors


NCCL_SCRIPT = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("nccl")
    dist.barrier()
    torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
    model = torch.nn.Linear(2, 1).cuda()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    wrapped(torch.full((1, 2), rank * 4.0)).sum().backward()
    assert model.weight.grad.tolist() == [[2, 2]] and dist.get_backend() == "nccl"
    message = torch.full((1,), rank * 7.0).cuda()
    work = dist.isend(message, 0) if rank else dist.irecv(message, 1)
    torch.cuda.synchronize()
    assert message.item() == 7 and work.wait()
    pair, message = dist.new_group(), message * rank
    work = dist.isend(message, 0, pair) if rank else dist.irecv(message, 1, pair)
    dist.destroy_process_group(pair)
    assert message.item() == 7
    print("done", flush=True)
"""


@pytest.mark.slow
def test_torchrun_and_nccl_under_remotedev_run(tmp_path):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=gpu",
        f"--master-port={free_port()}",
    ]
    script = script_at(tmp_path, NCCL_SCRIPT)
    done = run_command([*RUN, "--threads=1", "a/cpu,b/cpu", *launcher, script])
    assert done.stdout.count("done") == 2
