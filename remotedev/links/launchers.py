"""Builds the command for a launcher: a program, such as `srun`, that runs the words after it."""

import os
import re
import shlex

from . import bootstrap

_PASSING_WORDS_TO_A_SHELL = ("ssh", "autossh")
_HOME = re.compile(r"~[\w.-]*/", re.ASCII)
_LEADING_TO_OPENSSH = {"ssh", "caffeinate", "env", "nice", "nohup", "sshpass", "timeout"}


def shells_in(launcher: list[str]) -> int:
    return sum(os.path.basename(word) in _PASSING_WORDS_TO_A_SHELL for word in launcher)


def first_ssh(launcher: list[str]) -> int | None:
    """Where OpenSSH's own command is. In `gcloud compute ssh`, the word means something else."""
    names = list(map(os.path.basename, launcher))
    return names.index("ssh") if "ssh" in names and names[0] in _LEADING_TO_OPENSSH else None


def command(launcher: list[str], python: str) -> list[str]:
    """With an ordinary path, the added words mean the same after any number of shells."""
    if python.startswith("-"):
        raise ValueError(f"python={python!r} is not the path of an interpreter")
    words = [python, *bootstrap.SHELL_PROOF_ARGUMENTS]
    if home := _HOME.match(python):  # It means the home of wherever the launcher leads.
        words[:1] = "sh", "-c", f'exec {home[0]}"$0" "$@"', python[home.end() :]
    for _ in range(shells_in(launcher)):
        words = list(map(shlex.quote, words))
    return [*launcher, *words]
