"""What the two ends say about jobs, and about workers that outlive their client."""

from dataclasses import dataclass

from .messages import Command, Request

# From the far side, in place of the greeting. The rest of its line says why.
REFUSED = "<remotedev refused>"


@dataclass
class WatchJob(Command):
    """Asks for an empty reply to `ticket` once the job has ended."""

    job: int
    ticket: int


@dataclass
class ChooseGpu(Request[str]):
    """For "cuda:auto"."""

    ignores_errors = True
