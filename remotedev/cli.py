"""The command line: `remotedev doctor` and `remotedev worker`."""

import argparse
import os
import sys
from collections.abc import Sequence

from . import doctor
from .errors import RemoteError
from .links.rpc import peer


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="remotedev", description="Remote PyTorch devices.")
    commands = parser.add_subparsers(dest="command", required=True)

    check = commands.add_parser("doctor", help="try a target and measure its link")
    check.add_argument(
        "--verify", action="store_true", help="also compare small models with native torch there"
    )
    check.add_argument("--python", help="the interpreter on the target")
    check.add_argument("--timeout", type=float, default=60, help="seconds to allow for starting")
    check.add_argument(
        "--ssh-option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="as for ssh -o; may be repeated",
    )
    check.add_argument(
        "target",
        nargs="*",
        help="an ssh:// URL, a host, or a launcher after --; by default a spawned worker",
    )

    serve = commands.add_parser("worker", help="join a torch.distributed.rpc world and serve it")
    serve.add_argument("--name", help="default: worker<RANK>")
    serve.add_argument("--rank", type=int, default=os.environ.get("RANK"), help="default: $RANK")
    serve.add_argument(
        "--world-size", type=int, default=os.environ.get("WORLD_SIZE"), help="default: $WORLD_SIZE"
    )
    serve.add_argument("--master", metavar="HOST:PORT", help="default: $MASTER_ADDR:$MASTER_PORT")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "doctor":
            doctor.examine(
                options.target, options.python, options.timeout, options.ssh_option, options.verify
            )
        else:
            peer.serve(options.name, options.rank, options.world_size, options.master)
    except (RemoteError, ValueError) as error:
        print(
            f"remotedev {options.command} failed: {type(error).__name__}: {error}", file=sys.stderr
        )
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
