"""`confined.py SCRIPT` runs a script that must use no network, and leave the repository alone.

Libraries hide the errors of their telemetry, so an attempt also fails the run when it ends.
"""

import ipaddress
import os
import runpy
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
WRITABLE = Path.cwd(), Path(sys.prefix).resolve(), REPOSITORY / "build"
refused = []


def is_outside_host(host):
    try:
        return not ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host not in (None, "", "localhost")


def is_protected(name):
    if isinstance(name, int):
        return False
    path = Path(os.fsdecode(name)).resolve()
    is_writable = "__pycache__" in path.parts or any(map(path.is_relative_to, WRITABLE))
    return REPOSITORY in path.parents and not is_writable


def is_refused(event, arguments):
    match event, arguments:
        case ("socket.getaddrinfo" | "socket.gethostbyname", (host, *_)):
            return is_outside_host(host)
        case ("socket.connect" | "socket.sendto", (_, (host, *_))):
            return is_outside_host(host)
        case ("open", (name, _, flags)):
            return flags & (os.O_WRONLY | os.O_RDWR) and is_protected(name)
        case ("os.mkdir", (name, *_)):
            return is_protected(name) and not os.path.isdir(name)
    return False


def audit(event, arguments):
    if is_refused(event, arguments):
        refused.append(f"{event}{arguments}")
        raise PermissionError(f"these scripts may not call {refused[-1]}")


if __name__ == "__main__":
    sys.addaudithook(audit)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    if refused:
        sys.exit(f"It tried to use the network, or to write in the repository: {refused}")
