"""Says which step of starting a worker failed, from what its launcher printed."""

import re

from .bootstrap import OLD_PYTHON

CHOOSE_PYTHON = (
    "A non-interactive shell rarely activates conda or a venv: name the interpreter, as in "
    'ssh://host?python=~/env/bin/python or connect(..., python="~/env/bin/python").'
)
SET_UP = "`remotedev setup ssh://host` makes an environment there that matches this one."
AVOID_GATEWAY = (
    "remotedev needs `ssh -T HOST COMMAND` to run the command, with no terminal. With a rental "
    "service, use the machine's direct ssh address rather than its gateway. Otherwise remove "
    "any ForceCommand, a login script's `exec` of another shell, or a launcher's -t."
)
_BAD_HOST_KEY = "Host key verification failed|REMOTE HOST IDENTIFICATION"
_BAD_LOGIN = (
    r"Permission denied \(|Permission denied, please|Too many authentication failures"
    "|Authentication failed|account has expired|password has expired"
)
# Parts of the lines that we send to Python. Only a terminal or a shell sends them back.
_ECHO = r"sys\.path\[:\]|os\.execv\(sys\.executable|remotedev-boot|[A-Za-z0-9+/]{1000}"
_CAUSES = [
    (_ECHO, f"a terminal or a shell got what was meant for Python. {AVOID_GATEWAY}"),
    (
        _BAD_HOST_KEY,
        "ssh did not accept the host key. Run ssh to this host once, and check the key.",
    ),
    (
        _BAD_LOGIN,
        "the host refused authentication. Add your key with ssh-add or ssh-copy-id, "
        "and check the user name.",
    ),
    (
        "Could not resolve hostname|Connection refused|timed out|No route to host"
        "|Network is unreachable|kex_exchange_identification",
        "the host is unreachable. Check its name and port, and that plain ssh reaches it.",
    ),
    (OLD_PYTHON, f"its Python is too old. {SET_UP} {CHOOSE_PYTHON}"),
    (
        "not found|No such file or directory|cannot execute|Permission denied",
        f"Python was not found there. {CHOOSE_PYTHON}",
    ),
    (
        r"(?i)\b[pt]ty\b|\bterminal\b|exec request failed",
        f"the host wants a terminal, or takes no command. {AVOID_GATEWAY}",
    ),
]
_SSHS_OWN_FAILURE = 255


def cause(output: str, ssh_status: int | None) -> str | None:
    if known := next((text for pattern, text in _CAUSES if re.search(pattern, output)), None):
        return known
    is_pythons = re.search("Traceback|Fatal Python error", output)
    if ssh_status is not None and 0 <= ssh_status < _SSHS_OWN_FAILURE and not is_pythons:
        return f"ssh logged in, but the host did not start Python. {AVOID_GATEWAY}"
    return None


def is_refusal(output: str) -> bool:
    """Whether ssh reached the host, and would fail in the same way again."""
    return bool(re.search(f"{_BAD_HOST_KEY}|{_BAD_LOGIN}", output))


def is_echo(output: str) -> bool:
    return bool(re.search(_ECHO, output))


def shown(output: str) -> str:
    """What is ours is left out: it is long, and may hold the worker's variables."""
    before = re.split(rf"(?m)^.*?(?:{_ECHO}|os\.environ\.update)", output, maxsplit=1)[0]
    return before.strip()[-2000:]
