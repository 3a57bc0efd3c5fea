"""A script and its children get their devices, however Python is set up and they are started."""

import os
import subprocess
import sys
import textwrap
import venv

import pytest

from remotedev import launching

from ..support import run_command

RUN = [sys.executable, "-m", "remotedev", "run", "--threads", "1", "local/cpu"]


def run(command, folder, code, **variables):
    (folder / "script.py").write_text(textwrap.dedent(code))
    return run_command([*command, "script.py"], cwd=folder, env=os.environ | variables)


@pytest.mark.slow
def test_homebrews_python_and_a_script_with_no_main_guard(tmp_path):
    """Its sitecustomize renames the prefix. Like every Mac's Python, it defaults to `spawn`."""
    (tmp_path / "opt").symlink_to(sys.prefix)
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.prefix = {str(tmp_path / 'opt')!r}\n"
        "from multiprocessing import context, get_context\n"
        "context._default_context._default_context = get_context('spawn')\n"
    )
    code = """
        import sys, torch
        total = torch.zeros(1).cuda()
        for x in torch.utils.data.DataLoader(range(4), num_workers=1):
            total += x.cuda()
        print(total, sys.prefix[-4:])
    """
    done = run(RUN, tmp_path, code, PYTHONPATH=str(tmp_path))
    assert done.stdout == "tensor([6.], device='cuda:0') /opt\n"


@pytest.mark.slow
def test_a_child_has_the_device_whatever_its_environment(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/sitecustomize.py").write_text("print('mine', end=' ')")
    code = """
        import os, shlex, subprocess, sys
        count = "import torch; print(torch.cuda.device_count())"
        use = "import torch; print(torch.nn.Linear(1, 1).cuda()(torch.ones(1).cuda()).device)"
        hooked = "import sys; print('_remotedev_startup' in sys.modules)"
        kept = {k: v for k, v in os.environ.items() if k in ("HOME", "XDG_CACHE_HOME")}  # The core.
        subprocess.run([sys.executable, "-c", count], env=kept | {"PYTHONPATH": "mine"})
        subprocess.run([sys.executable, "-I", "-c", use])
        os.system("PYTHONPATH=mine " + shlex.join([sys.executable, "-c", count]))
        subprocess.run([sys.executable, "-c", hooked], env={"REMOTEDEV_CUDA": ""})
        os.environ.clear()
        os.environ["PYTHONPATH"] = "mine"
        subprocess.run([sys.executable, "-c", hooked])
        os.execve(sys.executable, [sys.executable, "-c", hooked], {})
    """
    printed = run(RUN, tmp_path, code).stdout.splitlines()
    assert printed == ["mine 1", "cuda:0", "mine 1", "False", "mine True", "True"]


def test_another_python_says_that_it_has_no_device(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "torch.py").write_text("")
    variables = launching.with_plan({}, f'{{"prefix": "{os.path.realpath(sys.prefix)}"}}')
    python = [tmp_path / "other/bin/python"]
    assert run(python, tmp_path, "import json", **variables).stderr == ""
    assert (
        "that Python has no remotedev" in run(python, tmp_path, "import torch", **variables).stderr
    )


@pytest.mark.parametrize("words", ["-I", "-uE a.py", "-X dev -S a.py", "-W ignore -Ic pass"])
def test_a_script_cannot_be_started_without_the_device(words):
    done = subprocess.run([*RUN, *words.split()], capture_output=True, text=True, input="")
    assert done.returncode == 1
    assert "Python would start without remotedev" in done.stderr


@pytest.mark.parametrize("words", ["a.py -I", "-Werror::ImportWarning", "-um pip -E", "-cIS"])
def test_other_words_are_not_taken_for_such_flags(words):
    assert launching._isolating_flag(words.split()) is None


@pytest.mark.slow
def test_a_child_that_runs_the_script_again_logs_in_only_to_use_a_device(tmp_path, sshd):
    code = f"""
        import multiprocessing, sys, torch, remotedev
        launcher = ["sh", "-c", 'echo >> launches; exec "$@"', "sh"]
        remotedev.connect("job", launcher, python=sys.executable)
        first = remotedev.RemoteDevice("job/cpu")
        second = remotedev.RemoteDevice("ssh://testbox/cpu?python={sys.executable}")

        def use_second(name):
            x = torch.ones(2, device=second)
            assert str(x.device) == name and (x + 1).tolist() == [2, 2]
            assert remotedev.RemoteDevice(x.device).worker == "testbox"

        if __name__ == "__main__":
            for start in "spawn", "forkserver":
                loader = torch.utils.data.DataLoader(
                    range(4), num_workers=1, multiprocessing_context=start
                )
                assert sum(x.to(first) for x in loader).item() == 6
            context = multiprocessing.get_context("spawn")
            child = context.Process(target=use_second, args=[str(second)])
            child.start()
            child.join()
            sys.exit(child.exitcode)
    """

    def logins():
        return (sshd.folder / "log").read_text().count("Accepted")

    before = logins()
    run([sys.executable], tmp_path, code, PATH=sshd.environment["PATH"])
    assert ((tmp_path / "launches").read_text(), logins() - before) == ("\n", 2)


@pytest.mark.slow
def test_as_cuda_at_the_top_of_a_script_starts_one_worker(tmp_path):
    code = """
        import sys, torch, remotedev
        launcher = ["sh", "-c", 'echo >> launches; exec "$@"', "sh"]
        remotedev.connect("job", launcher, python=sys.executable)
        remotedev.as_cuda("job/cpu")
        dev = remotedev.RemoteDevice("cuda:0")
        assert torch.cuda.is_available() and dev.worker == "job"
        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(
                range(4), num_workers=1, multiprocessing_context="spawn"
            )
            assert sum(x.cuda() for x in loader).item() == 6
    """
    run([sys.executable], tmp_path, code)
    assert (tmp_path / "launches").read_text() == "\n"
