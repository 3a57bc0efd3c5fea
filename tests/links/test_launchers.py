"""ssh, launchers and the doctor, against a real sshd."""

import importlib.util
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import torch

import remotedev
from remotedev import ConnectError, RemoteDevice, cli
from remotedev.connecting import workers
from remotedev.protocol import trials

from .. import servers
from ..support import free_port, python_command, run_command, run_script


def connect(sshd, host="testbox", python=sys.executable, **options):
    return remotedev.connect(
        "far", f"ssh://{host}", python=python, ssh_options=sshd.options, **options
    )


def interpreter(path, folder):
    """A Python that sees only the standard library and `folder`."""
    path.write_text(
        f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(folder))} exec {sys.executable} -S "$@"\n'
    )
    path.chmod(0o755)
    return str(path)


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """It has torch and what torch needs, and an awkward name."""
    folder = tmp_path_factory.mktemp("bare")
    needs = "torch torchgen functorch typing_extensions sympy mpmath filelock fsspec jinja2 "
    needs += "markupsafe networkx nvidia"
    for spec in filter(None, map(importlib.util.find_spec, needs.split())):
        place = Path(next(iter(spec.submodule_search_locations or [spec.origin])))
        (folder / place.name).symlink_to(place)
    return interpreter(folder / "my python;$(touch x)'", folder)


def test_one_line_is_enough(sshd):
    script = f"""
        dev = RemoteDevice("ssh://testbox/cpu?python={sys.executable}")
        x = torch.ones(2, device=dev)
        assert RemoteDevice("ssh://testbox") == dev and dev.worker == "testbox"
        assert (x + 1).tolist() == [2, 2]
    """
    run_script(script, env=sshd.environment)


@pytest.mark.slow
def test_the_readmes_example_survives_running_out_of_memory(sshd):
    script = f"""
        def train(dev):
            torch.manual_seed(0)
            nn = torch.nn
            model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).to(dev)
            optimizer, failed = torch.optim.AdamW(model.parameters(), eps=1e-3), []
            for step, inputs in enumerate(torch.randn(6, 4, 8)):
                try:
                    optimizer.zero_grad()
                    outputs = model(inputs.to(dev).repeat(2**32 if step == 2 else 1, 1))
                    outputs.square().mean().backward()
                    optimizer.step()
                    outputs[0].to("cpu")
                except RuntimeError as error:
                    failed.append((step, "allocate" in str(error)))
            return failed, model.cpu().state_dict()

        ours = train(RemoteDevice("ssh://testbox/cpu?python={sys.executable}"))
        torch.testing.assert_close(ours, train("cpu"))
        print(ours[0])
    """
    assert run_script(script, env=sshd.environment).stdout == "[(2, True)]\n"


@pytest.mark.parametrize("host", ["noisybox", "jumpedbox"])
def test_login_noise_and_jump_hosts(sshd, host):
    with connect(sshd, host):
        assert torch.ones(2, device=RemoteDevice("far")).sum().item() == 2


def test_the_far_side_needs_only_torch(sshd, bare_python, tmp_path, monkeypatch):
    package = tmp_path / "my_project"
    package.mkdir()
    (package / "__init__.py").write_text("")
    (package / "lazy.py").write_text("from .constants import TEN\n")
    (package / "constants.py").write_text("TEN = 10\n")
    (package / "nets.py").write_text(
        "import torch, remotedev\nfrom remotedev import RemoteDevice\nSCALE = 1\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        from .lazy import TEN\n"
        "        return x * SCALE * TEN\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    nets = importlib.import_module("my_project.nets")
    nets.SCALE = 3
    with connect(sshd, python=bare_python):
        dev = RemoteDevice("far")
        assert dev.run(importlib.util.find_spec, "remotedev") is None
        assert dev.create(nets.Net)(torch.ones(1)).item() == 30
        assert dev.run(lambda x: nets.Net()(x), torch.ones(1)).item() == 30
        with pytest.raises(ModuleNotFoundError, match=r"'_pytest.*' on the worker. Install"):
            dev.run(pytest.approx, 1)


def test_a_tilde_is_the_far_sides_home(sshd):
    with connect(sshd, python=f"~/{os.path.relpath(sys.executable, Path.home())}") as worker:
        assert worker.devices[0] == "cpu"


def test_prints_and_warnings_reach_the_user(linked, capsys):
    def noisy():
        import warnings

        print("from Python")
        os.write(1, b"from C\n")
        warnings.warn("careful", FutureWarning, stacklevel=1)
        return 1

    with pytest.warns(FutureWarning, match="careful"):
        assert linked.run(noisy) == 1
    assert capsys.readouterr().out == "from Python\n"


@pytest.mark.parametrize(
    ("host", "python", "cause"),
    [
        (f"testbox:{free_port()}", "python3", "unreachable"),
        ("lockedbox", "python3", "refused authentication"),
        ("strangebox", "python3", "did not accept the host key"),
        ("testbox", "/nowhere/python", "Python was not found"),
    ],
    ids=["closed port", "wrong key", "unknown host key", "no python"],
)
def test_a_failed_step_is_named(sshd, host, python, cause):
    with pytest.raises(ConnectError, match=cause):
        connect(sshd, host, python)


def test_no_torch(sshd, tmp_path):
    with pytest.raises(ConnectError, match=r"cannot import torch.*python="):
        connect(sshd, python=interpreter(tmp_path / "python", tmp_path))


def test_an_old_torch_gives_both_versions(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '1.13.1'\n")
    with pytest.raises(ConnectError, match=r"has torch 1.13.1, and this program has torch 2\."):
        remotedev.connect("far", [], python=interpreter(tmp_path / "python", tmp_path))


def test_a_silent_host_times_out(sshd):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        with pytest.raises(ConnectError, match="timed out"):
            connect(sshd, f"testbox:{mute.getsockname()[1]}", timeout=1)


@pytest.mark.parametrize(
    "url",
    [
        "ssh://-oProxyCommand=id",
        "ssh://-l@testbox",
        "ssh://testbox;id",
        "ssh://$(id)@testbox",
        "ssh://a%20b@testbox",
        "ssh://test\nbox",
        "ssh://testbox:port",
        "ssh://testbox?python=-c",
        "ssh://testbox?pyton=x",
        "ssh://me:secret@testbox",
        "ssh://",
        "testbox",
    ],
)
def test_nothing_in_a_url_becomes_an_option_or_a_command(sshd, url):
    with pytest.raises(ValueError):
        remotedev.connect("far", url, ssh_options=sshd.options)


@pytest.mark.slow
def test_launchers(sshd):
    for launcher in (["env", "MARK=1"], ["ssh", *sshd.options, "testbox", "export MARK=1;"]):
        with remotedev.connect("far", launcher, python=sys.executable, threads=1):
            assert RemoteDevice("far").run(
                lambda: (os.environ["MARK"], torch.get_num_threads())
            ) == ("1", 1)
    with pytest.raises(ConnectError, match="no-such-launcher"):
        remotedev.connect("far", ["no-such-launcher"])


@pytest.mark.slow
def test_doctor(sshd):
    doctor = [sys.executable, "-m", "remotedev", "doctor"]
    report = run_command(
        [*doctor, "--verify", f"ssh://testbox?python={sys.executable}"], env=sshd.environment
    )
    for fact in (torch.__version__, "cpu: ", "memory free", "round trip", "MB/s"):
        assert fact in report.stdout
    assert report.stdout.count("values agree") == 4
    failed = subprocess.run(
        [*doctor, "lockedbox"], env=sshd.environment, capture_output=True, text=True
    )
    assert failed.returncode == 1
    assert "ssh-copy-id" in failed.stderr
    assert "Traceback" not in failed.stderr


@pytest.mark.slow
def test_the_doctor_fails_on_a_difference(monkeypatch, capsys):
    run = trials.run
    monkeypatch.setattr(trials, "TRIALS", dict([list(trials.TRIALS.items())[-1]]))
    monkeypatch.setattr(trials, "run", lambda *args: (run(*args)[0] * 1.01, 1.0))
    assert cli.main(["doctor", "--verify"]) == 1
    printed = capsys.readouterr()
    assert "values DIFFER" in printed.out
    assert "differ from native torch in: seeded dropout" in printed.err


def far_python(folder):
    """A stand-in for torch makes the worker stop at once, and say what it was started with."""
    (folder / "torch.py").write_text("import os; raise ImportError(ascii(os.environ['MARK']))")
    return interpreter(folder / "python", folder)


AWKWARD = "a b;$(touch x)'\"`é\\&=%"


@pytest.mark.parametrize(
    "way", ["url", "ssh", "launcher", "ssh then srun", "wrapped", "script", "two hops"]
)
def test_variables_and_paths_stay_text(sshd, tmp_path, way):
    ssh = ["ssh", *sshd.options, "testbox"]
    (script := tmp_path / "gpubox").write_text(f'#!/bin/sh\nexec {shlex.join(ssh)} "$@"\n')
    script.chmod(0o755)
    folder = tmp_path / ("plain" if way == "script" else "my env's $HOME;")
    folder.mkdir()
    target = {
        "url": f"ssh://testbox?env.MARK={quote(AWKWARD, safe='')}",
        "ssh": "ssh://testbox",
        "launcher": ["env"],
        "ssh then srun": [*ssh, "nice", "-n1"],
        "wrapped": ["timeout", "60", *ssh],
        "script": [script],
        "two hops": ssh * 2,
    }[way]
    options = {"ssh_options": sshd.options} if isinstance(target, str) else {}
    env = None if way == "url" else {"MARK": AWKWARD}
    with pytest.raises(ConnectError, match=re.escape(ascii(AWKWARD))):
        remotedev.connect("far", target, python=far_python(folder), env=env, **options)


def test_a_tilde_is_the_home_of_where_a_launcher_leads(tmp_path):
    far_python(tmp_path)
    with pytest.raises(ConnectError, match="'there'"):
        remotedev.connect("far", ["env", f"HOME={tmp_path}", "MARK=there"], python="~/python")


def test_a_spawned_worker_gets_its_variables():
    with remotedev.spawn("marked", env={"MARK": AWKWARD}) as worker:
        assert RemoteDevice("marked").run(os.getenv, "MARK") == AWKWARD
        assert remotedev.spawn("marked") is worker
        with pytest.raises(ConnectError, match="is taken"):
            remotedev.spawn("marked", env={"MARK": "another"})


@pytest.mark.parametrize("env", [{"A=B": "1"}, {"": "1"}, {"A": None}, {"A": "\0"}, ["A=1"]])
def test_a_bad_variable_is_refused(env):
    with pytest.raises((TypeError, ValueError), match=r"env|variable"):
        remotedev.spawn("marked", env=env)


@pytest.mark.slow
def test_slurm_directly_and_behind_a_login_node(tmp_path):
    with ExitStack() as stack:
        (cluster,) = stack.enter_context(servers.hosts(1))
        sshd = stack.enter_context(servers.sshd(tmp_path, cluster.address, cluster.prefix))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        variables = stack.enter_context(servers.slurm(folder, cluster))
        script = python_command("""
            behind = ["ssh", "testbox", "SLURM_CONF=" + os.environ["SLURM_CONF"], "srun", "-n1"]
            for launcher in ["srun", "-n1"], behind:
                with remotedev.connect("job", launcher, python=sys.executable, env={"A": "b c"}):
                    dev, data = RemoteDevice("job"), torch.arange(10.0**6)
                    assert torch.equal((data.to(dev) + 1).cpu(), data + 1)
                    print(dev.run(os.getenv, "SLURM_JOB_ID"), dev.run(os.getenv, "A"))
        """)
        done = run_command([*cluster.prefix, *script], env=sshd.environment | variables)
    assert done.stdout == "1 b c\n2 b c\n"


@pytest.mark.parametrize(
    ("theirs", "verdict"), [("2.16.0", "has been"), ("2.11.0", "has not been")]
)
def test_the_warning_says_whether_two_versions_were_checked(monkeypatch, theirs, verdict):
    monkeypatch.setattr(torch, "__version__", "2.13.0")
    session = SimpleNamespace(name="far", facts=SimpleNamespace(torch=theirs))
    with pytest.warns(UserWarning, match=f"has torch {theirs}.*That pair {verdict} checked"):
        workers._warn_of_versions(session)
