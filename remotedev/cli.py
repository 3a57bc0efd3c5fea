"""The command line: `remotedev run`, `doctor`, `setup`, `ps` and the rest."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from . import launching
from .errors import RemoteError

_TARGET = "an ssh:// URL, a host, or a launcher after --"


def _connecting_flags() -> argparse.ArgumentParser:
    """Those that are not given stay out of the result, so that `connect` has the defaults."""
    flags = argparse.ArgumentParser(
        prog="remotedev run", add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    flags.add_argument("--python", help="the interpreter on the workers")
    flags.add_argument("--threads", type=int, help="torch.set_num_threads on the workers")
    flags.add_argument("--timeout", type=float, help="seconds to allow for starting")
    flags.add_argument("--heartbeat", type=float, help="seconds to notice a frozen worker")
    flags.add_argument("--reconnect", type=float, help="seconds to wait for a dropped link")
    flags.add_argument("--cache", metavar="FOLDER", help="where the workers keep weights")
    flags.add_argument(
        "--no-cache",
        dest="cache",
        action="store_false",
        default=argparse.SUPPRESS,
        help="the workers keep no weights",
    )
    repeated = {"--ssh-option": "as for ssh -o", "--env": "a variable for the workers"}
    for flag, meaning in repeated.items():
        flags.add_argument(
            flag, action="append", metavar="NAME=VALUE", help=f"{meaning}; may be repeated"
        )
    return flags


def _running_flags() -> argparse.ArgumentParser:
    flags = _connecting_flags()
    flags.add_argument("--keep", type=float, help="seconds for which idle workers outlive it")
    flags.add_argument(
        "--data",
        action="append",
        metavar="FOLDER[=THERE]",
        help="mirror a folder, and run the loaders that read it on the worker; may be repeated",
    )
    flags.add_argument(
        "--from-worker",
        action="append",
        metavar="PACKAGE",
        help="run a package's Python from the worker's environment here; may be repeated",
    )
    return flags


def _connecting_options(given: argparse.Namespace, *others: str) -> dict[str, Any]:
    options = {k: v for k, v in vars(given).items() if k not in ("command", *others)}
    if words := options.pop("ssh_option", None):
        options["ssh_options"] = [part for word in words for part in ("-o", word)]
    if words := options.pop("env", None):
        if not all("=" in word for word in words):
            raise ValueError("--env takes NAME=VALUE")
        options["env"] = dict(word.split("=", 1) for word in words)
    return options


def _run(given: argparse.Namespace) -> None:
    specs, rest = given.specs, given.arguments
    if rest and rest[0].startswith("--") and rest[0] != "--version":  # Flags may follow SPECS too.
        flags = _running_flags()
        flags.add_argument("arguments", nargs=argparse.REMAINDER)
        cut = next((i for i, word in enumerate(rest) if word[:1] == "-" != word[1:2]), len(rest))
        rest = [*vars(flags.parse_args(rest[:cut], given)).get("arguments", []), *rest[cut:]]
    options = _connecting_options(given, "specs", "arguments", "data", "from_worker")
    wishes = {
        launching.DATA_PLAN: launching.data_folders(getattr(given, "data", [])),
        launching.FROM_WORKER: getattr(given, "from_worker", []),
    }
    launching.become_python([specs], options, wishes, rest)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="remotedev", description="Remote PyTorch devices.")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        parents=[_running_flags()],
        allow_abbrev=False,
        help='run Python with remote devices as "cuda"',
    )
    run.add_argument("specs", help="such as ssh://gpubox or local/cpu, separated by commas")
    run.add_argument(
        "arguments", nargs=argparse.REMAINDER, help="as for python: a script, -m, -c or nothing"
    )

    check = commands.add_parser(
        "doctor", parents=[_connecting_flags()], help="try a target and measure its link"
    )
    check.add_argument(
        "--verify", action="store_true", help="also compare small models with native torch there"
    )
    check.add_argument(
        "target",
        nargs="*",
        help="an ssh:// URL, a host, or a launcher after --; by default a spawned worker",
    )

    cache = commands.add_parser(
        "cache",
        parents=[_connecting_flags()],
        allow_abbrev=False,
        help="show what remotedev stores on a machine",
    )
    cache.add_argument("--clear", action="store_true", help="delete what no worker is using")
    cache.add_argument("target", nargs="+", help=_TARGET)

    def on_machine(name: str, meaning: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, parents=[_connecting_flags()], allow_abbrev=False, help=meaning
        )
        if name == "setup":
            command.add_argument("target", nargs=1, help="an ssh:// URL or a host")
        else:
            command.add_argument("target", nargs="+", help=_TARGET)
        return command

    on_machine("ps", "show a machine's GPUs, and your workers there")
    logs = on_machine("logs", "print what a worker's jobs have printed")
    logs.add_argument("--follow", action="store_true", help="go on until Ctrl-C")
    for command in logs, on_machine("stop", "end a worker"):
        command.add_argument("name", help="the worker's name or pid")
    setup = on_machine("setup", "make an environment there that matches this one")
    setup.add_argument("packages", nargs="*", help="what to install besides torch")

    serve = commands.add_parser("worker", help="join a torch.distributed.rpc world and serve it")
    serve.add_argument("--name", help="default: worker<RANK>")
    serve.add_argument("--rank", type=int, default=os.environ.get("RANK"), help="default: $RANK")
    serve.add_argument(
        "--world-size", type=int, default=os.environ.get("WORLD_SIZE"), help="default: $WORLD_SIZE"
    )
    serve.add_argument("--master", metavar="HOST:PORT", help="default: $MASTER_ADDR:$MASTER_PORT")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if arguments is None else arguments)
    parser = _parser()
    options = parser.parse_args(given)
    target = getattr(options, "target", [])
    launcher = given[given.index("--") + 1 :] if "--" in given else []
    if options.command in ("logs", "stop") and launcher and launcher[0] != target[0]:
        if not launcher[0].startswith("-"):  # Or else the name would be taken for a host.
            parser.error(f"the name goes last: remotedev {options.command} -- LAUNCHER... NAME")
    if len(target) == 1 and launcher[:1] == target:
        target.insert(0, "env")  # It is a launcher, and one word alone would be taken for a host.
    try:
        if options.command == "run":
            _run(options)
        elif options.command == "doctor":
            from . import doctor  # Not at the top, since `run` would import torch twice.

            connecting = _connecting_options(options, "target", "verify")
            doctor.examine(options.target, connecting, options.verify)
        elif options.command == "cache":
            from .proxies.data import stored

            connecting = _connecting_options(options, "target", "clear")
            stored.report(options.target, connecting, options.clear)
        elif options.command in ("ps", "logs", "stop", "setup"):
            from .connecting import machines

            connecting = _connecting_options(options, "target", "name", "follow", "packages")
            if options.command == "setup":
                machines.set_up(options.target, connecting, options.packages)
            else:
                words = [getattr(options, each) for each in ("name", "follow") if each in options]
                machines.command(options.target, connecting, options.command, *words)
        else:
            from .links.rpc import peer

            peer.serve(options.name, options.rank, options.world_size, options.master)
    except (RemoteError, ValueError, OSError) as error:
        print(
            f"remotedev {options.command} failed: {type(error).__name__}: {error}", file=sys.stderr
        )
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
