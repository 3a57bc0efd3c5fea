"""Makes the links to each kind of target. A dialler takes the number of attempts since a drop."""

import os
import shlex
from collections.abc import Callable, Sequence

from ..launching import CUDA_PLAN
from . import bootstrap, launchers, sharing, ssh, terminal
from .base import Link
from .process import ProcessLink

DEFAULT_PYTHON = "python3"


def inherited_variables() -> dict[str, str]:
    """A worker uses its machine's real GPUs, whatever "cuda" means to its client."""
    variables = os.environ | {CUDA_PLAN: ""}
    if os.environ.get(CUDA_PLAN):
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    return variables


def ssh_dialler(
    address: ssh.SshAddress,
    python: str | None,
    options: Sequence[str],
    timeout: float,
    env: dict[str, str],
    goodbye: bytes | None,
) -> Callable[[int], Link]:
    prefers_setup, python = python is None, python or DEFAULT_PYTHON
    settings = sharing.settings_of(ssh.command(address, python, options, timeout))
    shared = sharing.options_for(settings)
    if settings.get("stdinnull") == "yes":  # Only then, since an old ssh refuses the option.
        options = ["-o", "StdinNull=no", *options]
    options = [*options, *ssh.cipher_options(settings, sharing.settings_of(ssh.UNCONFIGURED))]
    return lambda redial: ProcessLink(
        ssh.command(address, python, [*shared, *options], timeout, redial),
        f"ssh://{address.name}",
        environment=inherited_variables(),
        keep_terminal=terminal.exists(),
        is_shared=bool(shared),
        restart_line=bootstrap.restart_line(
            bootstrap.PYTHON_ARGUMENTS, {} if redial else env, prefers_setup
        ),
        goodbye=goodbye,
    )


def launcher_dialler(
    launcher: list[str], python: str | None, env: dict[str, str], goodbye: bytes | None
) -> Callable[[int], Link]:
    prefers_setup, python = python is None, python or DEFAULT_PYTHON
    command, shared = launchers.command(launcher, python), []
    if (at := launchers.first_ssh(launcher)) is not None:
        command[at + 1 : at + 1] = shared = sharing.options_for(sharing.settings_of(command[at:]))
    return lambda redial: ProcessLink(
        command,
        shlex.join(launcher or [python]),
        environment={"SLURM_UNBUFFEREDIO": "1", **inherited_variables()},
        keep_terminal=launchers.shells_in(launcher) > 0 and terminal.exists(),
        is_shared=bool(shared),
        restart_line=bootstrap.restart_line(
            bootstrap.SHELL_PROOF_ARGUMENTS, {} if redial else env, prefers_setup
        ),
        goodbye=goodbye,
    )
