"""ssh as people configure it: shared connections, passphrases, expired keys and gateways."""

import contextlib
import os
import pty
import re
import select
import shutil
import sys
import termios

import psutil
import pytest
import torch

import remotedev
from remotedev import ConnectError, RemoteDevice
from remotedev.connecting.options import WorkerOptions
from remotedev.links import launchers
from remotedev.tensors import targets

from .. import servers
from ..support import eventually, python_command, require, run_command, running


def connect(sshd, *ssh_options, **options):
    options |= {"python": sys.executable, "ssh_options": [*ssh_options, *sshd.options]}
    return remotedev.connect("far", "ssh://testbox", **options)


def cut_link():
    """It waits for the redial, since a master carries the killed ssh's bytes a moment longer."""
    link = targets.resolve(RemoteDevice("far")).session.link
    (cut := link._link)._process.kill()
    eventually(lambda: RemoteDevice("far").run(os.getpid) and link._link is not cut)


@pytest.mark.slow
def test_redialling_stops_before_a_site_would_ban_us(tmp_path):
    """The key has expired, and ssh goes on to a password that nobody is there to type."""
    with servers.sshd(tmp_path, settings="PasswordAuthentication yes") as sshd:
        asking = "-o", "BatchMode=no"
        script = f"""
            import psutil, pytest
            remotedev.connect("far", "ssh://testbox", python=sys.executable,
                              ssh_options={[*asking, *sshd.options]})
            dev = RemoteDevice("far")
            worker = psutil.Process(dev.run(os.getpid))
            open({str(tmp_path / "authorized")!r}, "w").close()
            next(each for each in psutil.Process().children() if each.name() == "ssh").kill()
            with pytest.raises(remotedev.WorkerLost, match="could not log in again.*key or agent"):
                dev.synchronize()
            worker.parents()[1].terminate()
        """
        run_command(python_command(script), start_new_session=True)
    log = (tmp_path / "log").read_text()
    assert log.count("closed by authenticating user") == 2
    assert log.count("Failed ") <= 2


@pytest.mark.slow
@pytest.mark.parametrize("way", ["url", "launcher"])
def test_the_users_other_sessions_outlive_the_worker(sshd, tmp_path_factory, way):
    socket = tmp_path_factory.mktemp("mux") / "s"
    sharing = "-o", "ControlMaster=auto", "-o", f"ControlPath={socket}"
    ssh = ["ssh", *sharing, *sshd.options, "testbox"]
    if way == "url":
        worker = connect(sshd, *sharing)
    else:
        worker = remotedev.connect("far", ssh, python=sys.executable)
    with worker, running([*ssh, "echo $SSH_CONNECTION; cat"]) as shell:
        x = torch.ones(2, device=RemoteDevice("far"))
        assert shell.stdout.readline().strip() == RemoteDevice("far").run(
            os.getenv, "SSH_CONNECTION"
        )
        if way == "url":
            cut_link()
        assert x.tolist() == [1, 1]
        worker.close()
        assert shell.communicate("still here", timeout=30)[0] == "still here"
    eventually(lambda: not socket.exists())


def test_a_config_that_closes_standard_input_is_overruled(sshd):
    with connect(sshd, "-o", "StdinNull=yes"):
        assert torch.ones(1, device=RemoteDevice("far")).item() == 1


def test_only_openssh_is_given_its_options():
    assert launchers.first_ssh(["timeout", "9", "/usr/bin/ssh", "login", "ssh", "node"]) == 2
    assert launchers.first_ssh(["gcloud", "compute", "ssh", "box", "--"]) is None


@contextlib.contextmanager
def in_a_terminal(code):
    """Yields the terminal's far end, and a function that waits for some text on it."""
    ours, theirs = pty.openpty()
    seen = bytearray()

    def expect(text):
        def has_come():
            if select.select([ours], [], [], 0)[0]:
                seen.extend(os.read(ours, 4096))
            return text in seen

        eventually(has_come, 120)
        del seen[: seen.index(text) + len(text)]

    take_it = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = python_command(code)
    command[-1] = f"{take_it}\n{command[-1]}"
    with open(ours), open(theirs), running(command, start_new_session=True, **streams):
        yield ours, expect


@pytest.mark.slow
def test_a_passphrase_is_asked_again_and_an_unanswered_prompt_leaves_echo_on(tmp_path):
    with servers.sshd(tmp_path) as sshd:
        run_command(["ssh-keygen", "-p", "-P", "", "-N", "a phrase", "-f", tmp_path / "key"])
        script = f"""
            import psutil
            options = dict(python=sys.executable, ssh_options=["-oBatchMode=no", *{sshd.options}])
            with remotedev.connect("far", "ssh://testbox", **options):
                dev = RemoteDevice("far")
                x = torch.ones(2, device=dev)
                daemon = psutil.Process(dev.run(os.getpid)).parents()[1]
                try:
                    while True:
                        next(p for p in psutil.Process().children() if p.name() == "ssh").kill()
                        print(x.tolist())
                except KeyboardInterrupt:
                    daemon.terminate()
            print("closed")
            time.sleep(300)
        """
        with in_a_terminal(script) as (terminal, expect):

            def echoes():
                return termios.tcgetattr(terminal)[3] & termios.ECHO

            for _ in range(2):
                expect(b"Enter passphrase")
                os.write(terminal, b"a phrase\n")
            expect(b"[1.0, 1.0]")
            expect(b"Enter passphrase")
            assert not echoes()
            os.write(terminal, b"\x03")
            expect(b"closed")
            assert echoes()


# `script` would outlive the connection.
GATEWAYS = {
    "refuses without a terminal": 'echo "Error: Your SSH client does not support PTY"',
    "forces a terminal": 'exec timeout 10 script -qec "$SSH_ORIGINAL_COMMAND" /dev/null',
    "starts a shell": "exec bash --norc",
    "shows a menu": "echo Choose a machine",
}


@pytest.mark.parametrize("env", [{}, {"TOKEN": "hunter2"}], ids=["", "env"])
@pytest.mark.parametrize("gateway", GATEWAYS)
def test_a_gateway_gets_a_short_error_with_the_remedy(tmp_path, gateway, env):
    require(sys.platform == "linux" and shutil.which("script"), "util-linux's script")
    with servers.sshd(tmp_path, settings=f"ForceCommand {GATEWAYS[gateway]}") as sshd:
        with pytest.raises(ConnectError, match="direct ssh address") as caught:
            connect(sshd, env=env)
    assert len(str(caught.value)) < 600
    assert not [word for word in ("hunter2", "timed out") if word in str(caught.value)]


def test_a_worker_is_a_fresh_python_that_shows_as_remotedev(linked):
    """A bare fork would have its parent's command line."""
    worker = psutil.Process(linked.run(os.getpid))
    assert worker.cmdline()[-2:] == ["remotedev", "worker"]
    assert worker.parent().cmdline()[-1] == "remotedev"
    assert worker.name() == "remotedev" or sys.platform != "linux"
    assert linked.run(lambda: sys.argv) == ["-c"]


@pytest.mark.slow
def test_a_fast_cipher_comes_first_unless_the_user_has_chosen(tmp_path):
    def ciphers_used(*options):
        before = len((tmp_path / "log").read_text())
        link = WorkerOptions("ssh://testbox", ssh_options=[*options, *sshd.options]).link()
        link.start(lambda _: None)
        eventually(lambda: "server->client cipher" in (tmp_path / "log").read_text()[before:])
        link.close(0)
        return set(re.findall(r"cipher: (\S+)", (tmp_path / "log").read_text()[before:]))

    with servers.sshd(tmp_path, settings="LogLevel DEBUG1") as sshd:
        assert ciphers_used() == {"aes128-gcm@openssh.com"}
        assert ciphers_used("-c", "aes256-ctr") == {"aes256-ctr"}
        with (tmp_path / "config").open("a") as config:
            config.write(" Ciphers aes192-ctr,aes128-gcm@openssh.com\n")
        assert ciphers_used() == {"aes192-ctr"}
