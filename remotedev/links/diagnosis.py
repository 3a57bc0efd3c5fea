"""Says which step of starting a worker failed, from what its launcher printed."""

import re

from .bootstrap import OLD_PYTHON

CHOOSE_PYTHON = (
    "A non-interactive shell rarely activates conda or a venv: name the interpreter, as in "
    'ssh://host?python=~/env/bin/python or connect(..., python="~/env/bin/python").'
)
_CAUSES = [
    (
        "Host key verification failed|REMOTE HOST IDENTIFICATION",
        "ssh did not accept the host key. Run ssh to this host once, and check the key.",
    ),
    (
        r"Permission denied \(|Too many authentication failures",
        "the host refused authentication. Add your key with ssh-add or ssh-copy-id, "
        "and check the user name.",
    ),
    (
        "Could not resolve hostname|Connection refused|timed out|No route to host"
        "|Network is unreachable|kex_exchange_identification",
        "the host is unreachable. Check its name and port, and that plain ssh reaches it.",
    ),
    (OLD_PYTHON, f"its Python is too old. {CHOOSE_PYTHON}"),
    (
        "not found|No such file or directory|cannot execute|Permission denied",
        f"Python was not found there. {CHOOSE_PYTHON}",
    ),
]


def cause(output: str) -> str | None:
    return next((text for pattern, text in _CAUSES if re.search(pattern, output)), None)
