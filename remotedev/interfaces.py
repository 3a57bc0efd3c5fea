"""This machine's network interfaces. Its source is also sent to the worker."""

import contextlib
import fcntl
import socket
import sys

_GET_ADDRESS = 0x8915 if sys.platform == "linux" else 0xC0206921  # SIOCGIFADDR

LOOPBACK = "127.0.0.1"


def addresses() -> dict[str, str]:
    """The IPv4 address of each that has one, by name."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_ADDRESS, name.encode().ljust(256, b"\0"))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found
