"""Keeps the user's other sessions out of an ssh that we will end."""

import os
import subprocess

_LINGER_SECONDS = 3


def settings_of(command: list[str]) -> dict[str, str]:
    """What the user's configuration makes of a command that starts with `ssh`."""
    try:
        shown = subprocess.run(
            [command[0], "-G", *command[1:]],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=10,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return dict(line.partition(" ")[::2] for line in os.fsdecode(shown).splitlines())


def options_for(settings: dict[str, str]) -> list[str]:
    """What goes right after `ssh`. Empty unless it is a master.

    With `ControlMaster` and no `ControlPersist`, later sessions run inside the first ssh. With
    both, the master is a process of its own, which lasts until its last session has ended.
    """
    master, persist = settings.get("controlmaster", "false"), settings.get("controlpersist", "no")
    if master == "false" or "controlpath" not in settings:
        return []
    if persist != "no":
        return ["-o", f"ControlPersist={persist}"]
    if master.endswith("ask"):  # A master of its own would ask whether to admit us.
        return ["-o", "ControlMaster=no"]
    return ["-o", f"ControlPersist={_LINGER_SECONDS}"]
