"""The command-line options that the examples for several workers share."""

import argparse

import remotedev


def parser(description, workers):
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    options.add_argument("--workers", type=int, default=workers, help="how many to spawn here")
    options.add_argument(
        "--devices", nargs="+", metavar="SPEC", help="use these instead, like ssh://host/cuda:0"
    )
    return options


def chosen(options):
    if options.devices:
        return [remotedev.RemoteDevice(spec) for spec in options.devices]
    if options.workers < 1:
        raise SystemExit("--workers must be at least 1")
    devices = []
    for number in range(options.workers):
        worker = remotedev.spawn(f"worker{number + 1}", threads=1)
        gpus = worker.devices[1:] or ["cpu"]
        devices.append(remotedev.RemoteDevice(f"{worker.name}/{gpus[number % len(gpus)]}"))
    return devices
