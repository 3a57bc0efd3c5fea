"""Builds the OpenSSH command for an `ssh://` URL. Nothing in the URL can become an option."""

import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from ..errors import ConnectError
from .bootstrap import PYTHON_ARGUMENTS

_FORM = "ssh://[user@]host[:port][/device][?python=PATH][&keep=SECONDS][&env.NAME=VALUE]"
# ssh puts these into ProxyCommand and Match lines, which a shell reads.
_HOST = re.compile(r"\w[\w.\-]*|[0-9A-Fa-f:.]+(%\w+)?", re.ASCII)
_USER = re.compile(r"\w[\w.\-@+]*", re.ASCII)
# With a CPU's AES instructions, it is two or three times as fast as ssh's first choice.
FAST_CIPHER = "aes128-gcm@openssh.com"
UNCONFIGURED = ["ssh", "-F", "none", "-T", "host"]


@dataclass(frozen=True)
class SshAddress:
    user: str | None
    host: str
    port: int | None
    device: str
    python: str | None
    env: dict[str, str]
    keep: float = 0

    @property
    def name(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.user + '@' if self.user else ''}{host}{f':{self.port}' if self.port else ''}"


def parse(url: str) -> SshAddress:
    def malformed(reason: str) -> ValueError:
        return ValueError(f"{url!r} is not a valid ssh URL: {reason}. The form is {_FORM}.")

    if not url.isprintable():
        raise malformed("it holds a control character")
    try:
        parts = urlsplit(url.strip(), allow_fragments=False)
        port = parts.port
    except ValueError as error:
        raise malformed(str(error).lower()) from None
    if parts.scheme != "ssh":
        raise malformed("it does not start with ssh://")
    if parts.password is not None:
        raise ValueError("an ssh URL cannot hold a password. Use a key or an ssh agent.")
    # Not parts.hostname, which lowers the case of an alias in ~/.ssh/config.
    host = re.sub(r":\d*$", "", parts.netloc.rpartition("@")[2].strip()).strip("[]")
    user = unquote(parts.username) if parts.username else None
    if not _HOST.fullmatch(host):
        raise malformed(f"{host!r} is not a host name")
    if user and not _USER.fullmatch(user):
        raise malformed(f"{user!r} is not a user name")
    options = dict(item.partition("=")[::2] for item in parts.query.split("&") if item)
    python = unquote(options.pop("python", "")) or None
    env = {key[4:]: unquote(options.pop(key)) for key in list(options) if key.startswith("env.")}
    if not re.fullmatch(r"\d+(\.\d*)?", keep := options.pop("keep", "0"), re.ASCII):
        raise malformed(f"keep is a number of seconds, not {keep!r}")
    if options:
        raise malformed(f"it has no option {next(iter(options))!r}")
    return SshAddress(user, host, port, parts.path.strip("/ "), python, env, float(keep))


def remote_command(python: str) -> str:
    """Words for the far side's shell. Only a leading `~/` is left for it to expand."""
    home = "~/" if python.startswith("~/") else ""
    path = python.removeprefix(home)
    if path.startswith("-") and not home:
        raise ValueError(f"python={python!r} is not the path of an interpreter")
    return f"{home}{shlex.quote(path)} {shlex.join(PYTHON_ARGUMENTS)}"


def cipher_options(settings: dict[str, str], defaults: dict[str, str]) -> list[str]:
    """Puts a fast cipher first, unless the user's configuration has a list of its own."""
    ciphers = settings.get("ciphers", "").split(",")
    if settings.get("ciphers") != defaults.get("ciphers") or FAST_CIPHER not in ciphers:
        return []
    return ["-o", f"Ciphers={','.join(sorted(ciphers, key=FAST_CIPHER.__ne__))}"]


def command(
    address: SshAddress, python: str, options: Sequence[str], timeout: float, redial: int = 0
) -> list[str]:
    client = shutil.which("ssh")
    if client is None:
        raise ConnectError("the ssh command was not found. Install the OpenSSH client.")
    # ssh takes the first value that it sees for an option, so the user's come before ours.
    arguments = [client, *map(str, options), "-T", "-e", "none"]
    if redial:
        timeout = min(timeout, 10)
        arguments += ["-o", "LogLevel=INFO"]  # A quiet ssh would not say that it was refused.
        arguments += ["-o", "NumberOfPasswordPrompts=1"]  # With no terminal, each is a failure.
    if redial % 2:  # A shared connection may be as dead as ours was, or be the only way in.
        arguments[1:1] = "-o", "ControlPath=none"
    for default in (f"ConnectTimeout={max(1, int(timeout * 0.9))}", "RemoteCommand=none"):
        arguments += ["-o", default]
    arguments += ["-o", "ClearAllForwardings=yes"]
    if address.user:
        arguments += ["-l", address.user]
    if address.port:
        arguments += ["-p", str(address.port)]
    return [*arguments, "--", address.host, f"exec {remote_command(python)}"]
