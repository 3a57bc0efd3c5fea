"""What this machine's own tools say of its GPUs, and of what happens at a logout."""

import getpass
import shlex
import subprocess
from pathlib import Path

_LOGIND = "org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager".split()


def lines_of(*command: str) -> list[str]:
    """Nothing, if the command is missing or fails."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [] if done.returncode else done.stdout.splitlines()


def ask_driver(kind: str, fields: str) -> list[list[str]]:
    """It makes no context on any GPU. Memory is in MiB, or a word where it is unknown."""
    lines = lines_of("nvidia-smi", f"--query-{kind}={fields}", "--format=csv,noheader,nounits")
    rows = (line.split(", ", fields.count(",")) for line in lines)
    return [row for row in rows if len(row) > fields.count(",")]


def ends_at_logout() -> bool:
    """Whether systemd will end this process with its login, by logind's own rule."""
    groups = Path("/proc/self/cgroup")
    if not groups.exists() or "/user@" in groups.read_text():
        return False
    names = "KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers"
    answers = lines_of("busctl", "get-property", *_LOGIND, *names)
    if len(answers) != len(names):
        return False
    only, spared = (shlex.split(answer)[2:] for answer in answers[1:])
    user = getpass.getuser()
    return user not in (spared or ["root"]) and (user in only if only else answers[0] == "b true")
