"""What is particular to torch.distributed.rpc."""

import os
import signal
import sys
from contextlib import ExitStack

import pytest
import torch

import remotedev
from remotedev import RemoteDevice

from .. import servers
from ..support import (
    counting,
    eventually,
    has_ended,
    python_command,
    rpc_environment,
    run_command,
    running,
)

RPC = """
        from torch.distributed import rpc
        options = rpc.TensorPipeRpcBackendOptions(_transports=["uv"])
"""
PEER = python_command(
    RPC
    + """
        rpc.init_rpc("worker1", rank=1, world_size=2, rpc_backend_options=options)
        rpc.shutdown()
"""
)
CLIENT = (
    RPC
    + """
        rpc.init_rpc("worker0", rank=0, world_size=2, rpc_backend_options=options)
        dev = RemoteDevice("worker1")
"""
)


def printed_pid(client):
    # Gloo greets on stdout in torch 2.10.
    return int(next(line for line in client.stdout if line.strip().isdigit()))


def test_a_rank_names_a_peer(rpc_world):
    assert RemoteDevice("rank:2/cpu") == RemoteDevice("peer2")
    with pytest.raises(remotedev.ConnectError, match="peer1"):
        RemoteDevice("rank:9")


def test_a_copy_between_peers_bypasses_the_client(rpc_world):
    one, two = RemoteDevice("peer1"), RemoteDevice("peer2")
    x = torch.arange(2**26, dtype=torch.int32, device=one)
    with counting(one) as first, counting(two) as second:
        assert x.to(two).equal(torch.arange(2**26, dtype=torch.int32, device=two))
    assert sum(each["bytes_sent"] + each["bytes_received"] for each in (first, second)) < 10**6


def test_rrefs(rpc_world):
    from torch.distributed import rpc

    dev = RemoteDevice("peer1")
    x = torch.arange(3e6, device=dev)
    with counting(dev) as grown:
        rref = remotedev.to_rref(x)
        x.zero_()
        back = remotedev.from_rref(rref.remote().mul(2))
        assert back.device == dev
        assert back[-1].item() == 5_999_998
    assert rref.owner_name() == "peer1"
    assert grown["bytes_sent"] + grown["bytes_received"] < 10**5
    with pytest.raises(TypeError, match="not to a list"):
        remotedev.from_rref(rpc.remote("peer1", list))


def test_only_a_peer_can_own_an_rref(dev):
    with pytest.raises(remotedev.RemoteError, match="not an RPC peer"):
        remotedev.to_rref(torch.ones(1, device=dev))


@pytest.mark.parametrize("group_first", [True, False])
@pytest.mark.slow
@pytest.mark.sliced
def test_peers_use_each_other_beside_ddp_and_distributed_autograd(tmp_path, group_first):
    script = python_command(
        RPC
        + f"""
        import torch.distributed as dist
        from torch.distributed import autograd
        rank = int(sys.argv[1])
        def join_group():
            dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
        if {group_first}:
            join_group()
        rpc.init_rpc(f"w{{rank}}", rank=rank, world_size=2, rpc_backend_options=options)
        dev = RemoteDevice(f"w{{1 - rank}}")
        if not {group_first}:
            join_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        (model(torch.ones(1)).to(dev) * (rank + 1)).sum().backward()
        assert model.module.bias.grad.item() == 1.5
        dist.barrier()
        with autograd.context() as context:
            x = torch.ones(2, requires_grad=True)
            autograd.backward(context, [rpc.rpc_sync(f"w{{1 - rank}}", torch.mul, (x, 3)).sum()])
            assert autograd.get_gradients(context)[x].tolist() == [3, 3]
            y = torch.ones(2, device=dev, requires_grad=True)
            (y * 2).sum().backward()
            assert y.grad.tolist() == [2, 2]
        rpc.shutdown()
    """
    )
    environment = rpc_environment()
    with running([*script, "1"], env=environment) as second:
        run_command([*script, "0"], env=environment)
        assert second.wait(60) == 0, second.stderr.read()


@pytest.mark.slow
def test_the_worker_ends_with_a_killed_client():
    environment = rpc_environment()
    script = python_command(
        CLIENT + "        print(dev.run(os.getpid), flush=True); time.sleep(600)"
    )
    with running(PEER, env=environment), running(script, env=environment) as client:
        pid = printed_pid(client)
        client.kill()
        eventually(lambda: has_ended(pid))


WAIT_FOR_LOSS = """
        from remotedev.tensors import targets
        targets.resolve(dev).session._connection.heartbeat = 4
        print(dev.run(os.getpid), flush=True)
        try:
            dev.run(time.sleep, 600)
        except remotedev.WorkerLost as error:
            print(error, flush=True)
"""


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_a_dead_or_frozen_peer_is_lost(fault):
    environment = rpc_environment()
    with running(PEER, env=environment) as peer:
        with running(python_command(CLIENT + WAIT_FOR_LOSS), env=environment) as client:
            pid = printed_pid(client)
            peer.send_signal(fault)
            assert "'worker1' was lost" in client.communicate(timeout=30)[0]
            assert client.returncode == 0
    eventually(lambda: has_ended(pid))


@pytest.mark.slow
def test_between_hosts_until_the_link_is_cut():
    with servers.hosts(2) as (laptop, box), ExitStack() as stack:
        worker = [sys.executable, "-m", "remotedev", "worker", "--name", "worker1", "--rank", "1"]
        worker += ["--world-size", "2", "--master", f"{laptop.address}:29500"]
        peer = stack.enter_context(running([*box.prefix, *worker]))
        environment = os.environ | {"MASTER_ADDR": laptop.address, "MASTER_PORT": "29500"}
        environment |= {"TP_SOCKET_IFNAME": "wire", "GLOO_SOCKET_IFNAME": "wire"}
        script = [*laptop.prefix, *python_command(CLIENT + WAIT_FOR_LOSS)]
        client = stack.enter_context(running(script, env=environment))
        assert printed_pid(client) > 0
        box.unplug()
        assert "the link is cut" in client.communicate(timeout=30)[0]
        peer.kill()
        assert "no authentication" in peer.stderr.read()


@pytest.mark.slow
def test_workers_under_torchrun(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, sys, torch, remotedev, remotedev.cli\n"
        "from torch.distributed import rpc\n"
        "if os.environ['RANK'] != '0':\n"
        "    sys.exit(remotedev.cli.main(['worker']))\n"
        "rpc.init_rpc('client', rank=0, world_size=2)\n"
        "print(torch.ones(2, device=remotedev.RemoteDevice('worker1')).sum().item())\n"
        "rpc.shutdown()\n"
    )
    environment = rpc_environment()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={environment['MASTER_PORT']}"]
    assert "2.0" in run_command([*torchrun, tmp_path / "job.py"], env=environment).stdout
