"""Ray and torch's RPC open ports for anyone, so they run where there is only loopback."""

import os
import socket
import subprocess
import sys

_UNSHARE = ["unshare", "--net"] + ["--map-current-user", "--keep-caps"] * (os.geteuid() != 0)
_WITH_LOOPBACK = ["sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "sh"]


def is_isolated():
    return sys.platform == "linux" and [name for _, name in socket.if_nameindex()] == ["lo"]


def enter(prepare):
    """Starts this program again in a network namespace, if it can. `prepare` runs first."""
    command = [*_UNSHARE, *_WITH_LOOPBACK]
    if sys.platform == "linux" and not is_isolated():
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            prepare()
            os.execvpe(command[0], [*command, *sys.orig_argv], os.environ | {"HF_HUB_OFFLINE": "1"})
