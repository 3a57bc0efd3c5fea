"""Real servers for tests: an sshd, and hosts in network namespaces."""

import getpass
import os
import shutil
import socket
import struct
import subprocess
import threading
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .support import eventually, free_port, require, run_command, running

SYSTEM_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"
SSHD = shutil.which("sshd", path=SYSTEM_PATH)


@dataclass
class Sshd:
    folder: Path
    port: int

    @property
    def options(self):
        return ["-F", str(self.folder / "config")]

    @property
    def environment(self):
        """Its `ssh` reads our config, as a user's reads ~/.ssh/config."""
        return os.environ | {"PATH": f"{self.folder}:{os.environ['PATH']}"}


@contextmanager
def sshd(folder, address="127.0.0.1", prefix=(), settings=""):
    """The host "testbox". "noisybox" is the same, with a login script that prints."""
    require(SSHD and shutil.which("ssh"), "OpenSSH's server and client")
    for key in ("host_key", "key", "noisy_key", "wrong_key"):
        run_command(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key])
    port, public = free_port(), {k.stem: k.read_text() for k in folder.glob("*.pub")}
    noise = r"echo Welcome; printf 'no newline \365RDV'; echo motd >&2; eval $SSH_ORIGINAL_COMMAND"
    (folder / "authorized").write_text(f'{public["key"]}command="{noise}" {public["noisy_key"]}')
    (folder / "known_hosts").write_text(f"[{address}]:{port} {public['host_key']}")
    (folder / "sshd_config").write_text(
        f"{settings}\n"  # The first value of each counts.
        f"ListenAddress {address}:{port}\nHostKey {folder}/host_key\nPidFile none\nUsePAM no\n"
        f"AuthorizedKeysFile {folder}/authorized\nStrictModes no\nPasswordAuthentication no\n"
        "KbdInteractiveAuthentication no\n"
    )
    (folder / "config").write_text(
        f"Host noisybox\n IdentityFile {folder}/noisy_key\n"
        f"Host lockedbox\n IdentityFile {folder}/wrong_key\n"
        f"Host strangebox\n UserKnownHostsFile {folder}/no_hosts\n"
        f"Host jumpedbox\n ProxyJump testbox\n"
        f"Host testbox strangebox jumpedbox\n IdentityFile {folder}/key\n"
        f"Host *\n HostName {address}\n Port {port}\n User {getpass.getuser()}\n"
        f" UserKnownHostsFile {folder}/known_hosts\n StrictHostKeyChecking yes\n"
        " IdentitiesOnly yes\n BatchMode yes\n"
    )
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n')
    (folder / "ssh").chmod(0o755)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    log = folder / "log"
    with subprocess.Popen([*prefix, SSHD, "-D", "-E", log, "-f", folder / "sshd_config"]) as server:
        try:
            eventually(lambda: log.exists() and "listening" in log.read_text())
            yield Sshd(folder, port)
        finally:
            server.terminate()


@dataclass
class Host:
    namespace: str
    address: str

    @property
    def prefix(self):
        return ["ip", "netns", "exec", self.namespace]

    def unplug(self):
        run_command([*self.prefix, "ip", "link", "set", "wire", "down"])


@contextmanager
def hosts(count):
    """Hosts that reach each other over a bridge, and nothing else."""
    require(os.geteuid() == 0 and shutil.which("ip"), "root and iproute2")
    stem = f"rdv{uuid.uuid4().hex[:8]}"
    made = [Host(f"{stem}-{n}", f"10.77.0.{n + 1}") for n in range(count)]

    def ip(namespace, words):
        run_command(["ip", "-n", namespace, *words.split()])

    with ExitStack() as stack:
        for namespace in (stem, *(host.namespace for host in made)):
            run_command(["ip", "netns", "add", namespace])
            stack.callback(run_command, ["ip", "netns", "delete", namespace])
        ip(stem, "link add switch up type bridge")
        for n, host in enumerate(made):
            ip(stem, f"link add port{n} type veth peer name wire netns {host.namespace}")
            ip(stem, f"link set port{n} master switch up")
            ip(host.namespace, f"address add {host.address}/24 dev wire")
            ip(host.namespace, "link set wire up")
            ip(host.namespace, "link set lo up")
        yield made


@contextmanager
def slurm(folder, host):
    """A cluster of one node, inside `host`. Yields the variables with which `srun` finds it."""
    tools = [shutil.which(name, path=SYSTEM_PATH) for name in ("munged", "slurmctld", "slurmd")]
    require(all(tools), "Slurm and MUNGE")
    name, key = socket.gethostname().partition(".")[0], folder / "munge.key"
    key.write_bytes(os.urandom(128))
    key.chmod(0o400)
    (folder / "spool").mkdir()
    (folder / "slurm.conf").write_text(
        f"ClusterName=test\nSlurmctldHost={name}({host.address})\nSlurmUser=root\n"
        f"AuthInfo=socket={folder}/munge\nStateSaveLocation={folder}/state\n"
        f"SlurmdSpoolDir={folder}/spool\nSlurmctldPidFile={folder}/control.pid\n"
        f"SlurmdPidFile={folder}/node.pid\nProctrackType=proctrack/linuxproc\nMpiDefault=none\n"
        f"SlurmdParameters=config_overrides\nNodeName={name} NodeAddr={host.address} CPUs=1\n"
        f"PartitionName=all Nodes={name} Default=YES\n"
    )
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    commands = [[tools[0], "-Ff", f"--socket={folder}/munge", *files]]
    commands += [[tool, "-D"] for tool in tools[1:]]

    def is_idle():
        asked = [*host.prefix, "sinfo", "-ho", "%T"]
        return (
            subprocess.run(asked, env=os.environ | variables, capture_output=True).stdout
            == b"idle\n"
        )

    with ExitStack() as stack:
        for command in commands:
            options = {"env": os.environ | variables, "stdout": None, "stderr": None}
            # Not `host.prefix`, which hides the control groups that slurmd looks for.
            inside = ["nsenter", f"--net=/run/netns/{host.namespace}"]
            stack.enter_context(running([*inside, *command], **options))
            eventually((folder / "munge").exists)
        eventually(is_idle, 60)
        yield variables


class Relay:
    """A TCP relay on loopback that can reset its connections, go silent, or refuse new ones."""

    def __init__(self, port):
        self.flowing, self.refuses = threading.Event(), False
        self.flowing.set()
        self.reset_after = None  # Bytes towards the server.
        self._listener, self._sockets = socket.create_server(("127.0.0.1", 0)), []
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                if self.refuses:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", port))
                self._sockets += near, far
                for ends in (near, far, True), (far, near, False):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, is_upward):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and self.flowing.wait():
                if is_upward and self.reset_after is not None:
                    self.reset_after -= len(data)
                    if self.reset_after < 0:
                        return self.reset()
                sink.sendall(data)
            self.flowing.wait()
            sink.shutdown(socket.SHUT_WR)

    def reset(self):
        self.reset_after, dropped, self._sockets = None, self._sockets, []
        for each in dropped:
            with suppress(OSError), each:
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                each.shutdown(socket.SHUT_RD)

    def close(self):
        self.flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()
