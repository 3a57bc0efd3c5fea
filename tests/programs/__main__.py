"""`make test-programs`."""

import argparse
import sys

import torch

from . import older, running, table
from .catalog import PROGRAMS


def main():
    names = [program.name for program in PROGRAMS]
    parser = argparse.ArgumentParser(prog="python -m tests.programs")
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--slice", action="store_true", help="run the programs that CI runs")
    parser.add_argument("--write", action="store_true", help="rewrite their rows in the docs")
    parser.add_argument("--older", action="store_true", help="use the releases in older.txt")
    options = parser.parse_args()
    if options.older and options.write:
        parser.error("the table is of the current releases, so --write excludes --older")
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no program {', '.join(sorted(unknown))}. Known: {', '.join(names)}")
    if torch.backends.cuda.is_built():
        parser.error("this needs a CPU build of torch, as a laptop has. Use `make test-programs`")
    chosen = [p for p in PROGRAMS if p.name in options.names or (options.slice and p.in_slice)]

    agree = table.waits_no_more if options.slice else table.agree
    failed, variables = [], older.variables() if options.older else {}
    for program in chosen or PROGRAMS:
        try:
            row = table.cells(program, running.check(program, variables))
            if options.write:
                table.write([row])
            elif not options.older and not agree(table.read().get(program.library), row):
                raise running.Failure(
                    f"its row in {table.PAGE.name} is stale. If this one is right, run "
                    f"make test-programs ARGS='--write {program.name}'\n{table.line(row)}"
                )
            print(f"ok      {program.name}: {row[4]} waits and {row[5]} kB a step", flush=True)
        except running.Failure as failure:
            failed.append(program.name)
            print(f"FAILED  {program.name}: {failure}", flush=True)
    if failed:
        print(f"Failed: {' '.join(failed)}. The logs are in {running.OUTPUT}.")
    return bool(failed)


sys.exit(main())
