"""Makes the link for each kind of target. `redial` counts the attempts after a drop."""

import os
import shlex
from collections.abc import Sequence

from ..launching import CUDA_PLAN
from . import bootstrap, launchers, ssh
from .base import Link
from .process import ProcessLink


def inherited_variables() -> dict[str, str]:
    """A worker uses its machine's real GPUs, whatever "cuda" means to its client."""
    ours = (CUDA_PLAN, "CUDA_VISIBLE_DEVICES") if CUDA_PLAN in os.environ else ()
    return {name: value for name, value in os.environ.items() if name not in ours}


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def ssh_link(
    address: ssh.SshAddress,
    python: str,
    options: Sequence[str],
    timeout: float,
    env: dict[str, str],
    goodbye: bytes | None,
    redial: int,
) -> Link:
    return ProcessLink(
        ssh.command(address, python, options, timeout, redial),
        f"ssh://{address.name}",
        environment=inherited_variables(),
        keep_terminal=_has_terminal(),
        restart_line=bootstrap.restart_line(bootstrap.PYTHON_ARGUMENTS, {} if redial else env),
        goodbye=goodbye,
    )


def launcher_link(
    launcher: list[str], python: str, env: dict[str, str], goodbye: bytes | None, redial: int
) -> Link:
    return ProcessLink(
        launchers.command(launcher, python),
        shlex.join(launcher or [python]),
        environment={"SLURM_UNBUFFEREDIO": "1", **inherited_variables()},
        keep_terminal=launchers.shells_in(launcher) > 0 and _has_terminal(),
        restart_line=bootstrap.restart_line(bootstrap.SHELL_PROOF_ARGUMENTS, {} if redial else env),
        goodbye=goodbye,
    )
