"""Workers that outlive their client, behind a real sshd. Most tests share one."""

import contextlib
import os
import re
import signal
import sys
import time
import weakref
from concurrent import futures

import pytest
import torch
from jupyter_client.manager import start_new_kernel

import remotedev
from remotedev import ConnectError, RemoteDevice, RemoteError, RemoteModule, WorkerLost, cli
from remotedev.connecting.options import WorkerOptions
from remotedev.links import bootstrap, commands
from remotedev.links.process import ProcessLink
from remotedev.session.handshake import dial
from remotedev.session.session import Session
from remotedev.worker.device import choosing
from remotedev.worker.host import machine

from .. import servers
from ..links.test_resuming import options_for, socket_of
from ..support import (
    ROOT,
    assert_same,
    bad_lookup,
    eventually,
    has_ended,
    run_command,
    running,
    tied_net,
)

pytestmark = pytest.mark.slow
NVIDIA_SMI = """#!/bin/sh
case $1 in
*uuid*) printf 'GPU-b, 900\\nGPU-hidden, 9000\\nGPU-a, 100\\n' ;;
*gpu=*) echo '0, 20480, 81920, NVIDIA A100' ;;
esac
"""


def add_program(folder, name, text):
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)


class Box:
    def __init__(self, sshd, relay, home):
        self.sshd, self.relay, self.home = sshd, relay, home
        add_program(home, "nvidia-smi", NVIDIA_SMI)
        self.env = {"HOME": str(home), "PATH": f"{home}:{os.environ['PATH']}"}
        self.options = {"python": sys.executable, "env": self.env, "threads": 1, "keep": 600}
        self.options |= {"ssh_options": options_for(sshd, relay), "timeout": 240}

    @contextlib.contextmanager
    def client(self, **options):
        with remotedev.connect("lab", "ssh://testbox", **self.options | options):
            yield RemoteDevice("lab")

    def command(self, verb, *words):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", self.sshd.environment["PATH"])
            return cli.main([*self.command_line(verb)[3:], *words])

    def command_line(self, verb):
        flags = [f"--env={name}={value}" for name, value in self.env.items()]
        return [
            sys.executable,
            "-m",
            "remotedev",
            verb,
            f"--python={sys.executable}",
            *flags,
            "testbox",
        ]


@pytest.fixture(scope="module")
def box(sshd, tmp_path_factory):
    with contextlib.closing(servers.Relay(sshd.port)) as relay:
        made = Box(sshd, relay, tmp_path_factory.mktemp("home"))
        yield made
        made.command("stop", "lab")


def test_only_what_is_kept_reaches_the_next_client(box, capsys):
    net, x = tied_net().eval(), torch.randn(4, 6)
    with box.client() as dev:
        pid, scratch = dev.run(os.getpid), dev.create(torch.nn.Identity)
        dev.kept.update(model=tied_net().eval().to(dev), steps=torch.arange(3).to(dev), gone=1)
        dev.kept["watch"] = dev.create(weakref.ref, scratch)
        del dev.kept["gone"]
        torch.set_default_dtype(torch.float64)
        try:
            assert dev.run(torch.get_default_dtype) == torch.float64
            bad_lookup(dev)
            with pytest.raises(IndexError):
                remotedev.connect("lab", "ssh://testbox", **box.options).close()
        finally:
            torch.set_default_dtype(torch.float32)
    assert box.command("ps") == 0
    listed = capsys.readouterr().out
    assert re.search(r"0 +NVIDIA A100 +20.0 GiB +80.0 GiB", listed)
    assert re.search(rf"lab +{pid} +idle +0 .* GiB .*model, steps, watch", listed)
    with box.client() as dev:
        assert (dev.run(os.getpid), dev.run(torch.get_default_dtype)) == (pid, torch.float32)
        assert dev.kept["watch"]() is None
        assert dev.kept["steps"].tolist() == [0, 1, 2]
        model = dev.kept["model"]
        assert isinstance(model, RemoteModule)
        assert model is dev.kept["model"]
        assert model[0].weight is model[4].weight
        assert_same(model(x), net(x))
        model.cpu()
        with pytest.raises(KeyError, match="Kept: model, steps"):
            dev.kept["gone"]
    with box.client() as dev:
        assert_same(dev.kept["model"](x), net(x))
        dev.kept.clear()


def test_training_resumes_with_every_edit(box):
    def start(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout()).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def train(model, optimizer, scheduler):
        for _ in range(2):
            optimizer.zero_grad()
            model.eval()(torch.ones(3, device=model[0].bias.device)).square().sum().backward()
            optimizer.step()
            scheduler.step()
        model[0].bias.data = model[0].bias.data + 1

    local, names = start("cpu"), ("model", "optimizer", "scheduler")
    with box.client() as dev:
        originals, grown = start(dev), torch.ones(2, device=dev)
        dev.kept.update(zip(names, originals, strict=True), grown=grown)
        train(*originals)
        grown.unsqueeze_(0)
    with box.client() as dev:
        with torch.inference_mode():
            assert not dev.kept["model"].training
        train(*(dev.kept[name] for name in names))
        dev.kept["model"].train()[0].weight.requires_grad_(False)
    train(*local)
    train(*local)
    with box.client() as dev:
        model = dev.kept["model"]
        assert_same(model.state_dict(), local[0].state_dict())
        assert (model.training, model[0].weight.requires_grad) == (True, False)
        assert dev.kept["grown"].shape == (1, 2)
        dev.kept.clear()


def test_a_job_runs_on_alone_and_a_later_client_follows_it(box, capsys, monkeypatch):
    def train(folder):
        while not (folder / "go").exists():
            time.sleep(0.01)
        for step in range(300):
            print("step", step, "." * 10_000)
        return torch.arange(3)

    def forever(mark):
        mark.touch()
        while True:
            time.sleep(0.01)

    with box.client() as dev:
        dev.kept.update(job=dev.submit(train, box.home), bad=dev.submit(int, "x"))
        dev.kept["endless"] = dev.submit(forever, box.home / "x")
        unfinished = dev.kept["job"]
        call = futures.ThreadPoolExecutor(1).submit(dev.run, forever, box.home / "called")
        eventually((box.home / "called").exists, 120)
        monkeypatch.setattr("remotedev.connecting.workers._KEPT_PATIENCE", 0)
    assert type(unfinished.exception()) is type(call.exception()) is WorkerLost
    (box.home / "go").touch()
    eventually(lambda: box.command("logs", "lab") or "step 299" in capsys.readouterr().out, 120)
    box.command("logs", "lab")
    assert 10**6 < len(capsys.readouterr().out) < 2 * 10**6
    with box.client() as dev:
        assert dev.kept["job"].result().tolist() == [0, 1, 2]
        with pytest.raises(ValueError, match="invalid literal"):
            dev.kept["bad"].result()
        endless = dev.kept["endless"]
        assert endless.running()
        assert endless.cancel()
        with pytest.raises(futures.CancelledError):
            dev.kept["endless"].result()
        dev.kept.clear()


def test_other_clients_are_refused_and_harm_nothing(box, monkeypatch):
    def intrude(**options):
        link = WorkerOptions("ssh://testbox", **box.options | options).link()
        hooks = {"on_end": lambda: None, "recover": lambda *_: None}
        Session(dial("lab", link, None, 240, 30), **hooks)

    with box.client() as dev:
        dev.kept["x"] = 1
        with pytest.raises(ConnectError, match=f"'lab'.*in use by .*pid {os.getpid()} on"):
            intrude()
        with pytest.raises(ConnectError, match="your env's CUDA_VISIBLE_DEVICES"):
            intrude(env=box.env | {"CUDA_VISIBLE_DEVICES": "1"})
        monkeypatch.setattr(bootstrap, "fingerprint", lambda: "other")
        with pytest.raises(ConnectError, match=r"this is .*other.*unharmed"):
            intrude()
        assert dev.kept.pop("x") == 1


def test_a_printing_call_goes_on_while_its_client_is_away(box, capsys):
    def chatter(folder):
        (folder / "started").touch()
        while not (folder / "away").exists():
            time.sleep(0.01)
        for _ in range(200):
            print("." * 100_000)
        print("the end")
        (folder / "finished").touch()

    with box.client() as dev, futures.ThreadPoolExecutor(1) as pool:
        call = pool.submit(dev.run, chatter, box.home)
        eventually((box.home / "started").exists, 120)
        box.relay.flowing.clear()
        try:
            (box.home / "away").touch()
            eventually((box.home / "finished").exists, 120)
        finally:
            box.relay.flowing.set()
        call.result()
        eventually(lambda: "the end" in capsys.readouterr().out, 120)


def test_a_client_takes_over_from_one_whose_link_is_down(box, capsys):
    with box.client() as dev:
        dev.kept["x"] = 1
        box.relay.refuses = True
        try:
            box.relay.reset()
            eventually(lambda: "Reconnecting" in capsys.readouterr().err, 120)
            remotedev.connect("lab", "ssh://testbox", **box.options).close()
        finally:
            box.relay.refuses = False
    eventually(lambda: box.command("ps") or "link down" in capsys.readouterr().out, 120)
    with box.client() as dev:
        assert dev.kept.pop("x") == 1


def test_the_log_of_a_crash_stays_and_a_fresh_worker_ends_when_idle(box, capsys):
    def crash(mark):
        while not mark.exists():
            time.sleep(0.01)
        print("last words")
        os._exit(1)

    with box.client() as dev:
        dev.submit(crash, box.home / "crash")
    (box.home / "crash").touch()
    eventually(lambda: box.command("ps") or " dead " in capsys.readouterr().out, 120)
    with running([*box.command_line("logs"), "lab", "--follow"], env=box.sshd.environment) as logs:
        assert "last words\n" in logs.stdout
        logs.send_signal(signal.SIGINT)
        assert logs.wait(120) == 130
    add_program(box.home, "busctl", "#!/bin/sh\nprintf 'b true\\nas 0\\nas 1 \"nobody\"\\n'")
    try:
        with pytest.warns(RuntimeWarning) as caught, box.client(keep=0.5) as dev:
            pid, path = dev.run(os.getpid), socket_of(dev)
        assert re.search("(?s)enable-linger.*crashed.*last words", str([w.message for w in caught]))
    finally:
        (box.home / "busctl").unlink()
    eventually(lambda: has_ended(pid) and not path.parent.exists(), 120)
    assert box.command("stop", "lab") == 1
    assert "is named 'lab'. Known: none" in capsys.readouterr().err


def test_a_call_that_stop_ends_raises_worker_lost(box):
    def wait_for_ever(path):
        path.touch()
        time.sleep(600)

    def stop():
        eventually(started.exists, 120)
        run_command([*box.command_line("stop"), "lab"], env=box.sshd.environment)

    started = box.home / "started"
    with box.client(keep=60) as dev, futures.ThreadPoolExecutor() as pool:
        stopping = pool.submit(stop)
        with pytest.raises(WorkerLost, match=r"(?s)tensors are gone.*ended by `remotedev stop`"):
            dev.run(wait_for_ever, started)
    stopping.result()


def test_a_commands_error_that_overtakes_its_output_is_shown():
    late = ["sh", "-c", 'out=$("$@"); status=$?; sleep 0.5; echo "$out"; exit $status', "sh"]
    line = bootstrap.first_line({"command": ["stop", "nobody"]}, None)
    link = ProcessLink([*late, sys.executable, *bootstrap.PYTHON_ARGUMENTS], "late")
    with pytest.raises(RemoteError, match="is named 'nobody'"):
        commands.run(link, line, 120)


def test_a_name_before_a_launcher_is_not_taken_for_a_host(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit):
        cli.main(["stop", "lab", "--", "env"])
    assert "the name goes last" in capsys.readouterr().err


def test_the_tutorials_model_survives_a_restart_of_the_kernel(box, capsys):
    def run(code):
        reply = client.execute_interactive(code, output_hook=collect, timeout=240)["content"]
        assert reply["status"] == "ok", reply["evalue"]

    def collect(message):
        shown.extend(message["content"].get("data", {}).values())

    save = f"""
        from transformers import GPT2Config, GPT2LMHeadModel
        GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=1)).save_pretrained("{box.home}/m")
    """
    cell = re.search(r"(?s)```py\n(.*?)```", (ROOT / "docs/tutorial.md").read_text())[1]
    url = f"testbox:{box.relay.port}/cpu?python={sys.executable}&env.HOME={box.home}&"
    cell = cell.replace("gpubox/cuda:auto?", url).replace('"gpt2"', f'"{box.home}/m"')
    known = box.sshd.folder / "known_hosts"
    key = known.read_text().splitlines()[0].split(" ", 1)[1]
    known.write_text(f"{known.read_text()}[127.0.0.1]:{box.relay.port} {key}\n")
    variables = box.sshd.environment | {"IPYTHONDIR": str(box.home), "HF_HUB_OFFLINE": "1"}
    (manager, client), shown = start_new_kernel(env=variables), []
    try:
        run(save)
        shown.clear()
        run(cell)
        before, shown = shown[-1], []
        manager.restart_kernel(now=True)
        client.wait_for_ready(240)
        box.relay.reset_after = 10**9
        run(cell)
        # The weights are 3.2 MB. Our source and the test of the link's speed take up to 1.4.
        assert 0 < 10**9 - box.relay.reset_after < 2 * 10**6
        assert shown == [before]
        assert before.startswith("tensor([[")
        run("dev.run(__import__('os').getpid)")
    finally:
        stopped = box.command("stop", f"testbox:{box.relay.port}")
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert stopped == 0
    assert has_ended(int(shown[-1]))


def test_auto_is_the_freest_gpu_that_is_visible(tmp_path, monkeypatch):
    add_program(tmp_path, "nvidia-smi", NVIDIA_SMI)
    monkeypatch.setenv("PATH", str(tmp_path))
    gpus = [type("Properties", (), {"uuid": uuid}) for uuid in "ab"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    assert choosing.freest_gpu.__wrapped__() == "cuda:1"
    assert not machine.ends_at_logout()
    (tmp_path / "nvidia-smi").unlink()
    with pytest.raises(RuntimeError, match="Name a GPU"):
        choosing.freest_gpu.__wrapped__()


def test_a_child_that_reruns_the_script_gets_its_parents_choice(other, monkeypatch):
    monkeypatch.setenv("REMOTEDEV_AUTO", "")
    with pytest.raises(ConnectError, match="has no device cuda:0"):
        RemoteDevice("other/cuda:auto")
    monkeypatch.setattr("remotedev.connecting.children.is_rerunning_script", lambda: True)
    monkeypatch.setattr("remotedev.tensors.targets._postponed", {})
    assert RemoteDevice("ssh://other/cuda:auto").device == torch.device("cuda:0")


def test_bad_input(other):
    with pytest.raises(ValueError, match="keep is a number of seconds"):
        remotedev.connect("never", [], keep=True)
    with pytest.raises(ValueError, match="keep is a number of seconds"):
        RemoteDevice("ssh://never?keep=1h")
    with pytest.raises(TypeError, match="are strings"):
        other.kept[1] = 1
