"""An epoch on a folder of images, by a script that knows nothing of remotedev.

Run as a script, it trains on the folder that it is given, and prints its seconds and its loss.
"""

import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

NAME = "An image epoch"
IMAGES, BATCH, SIDE, CROP = 2048, 32, 72, 64


class Images(torch.utils.data.Dataset):
    def __init__(self, root):
        self.files = sorted(map(str, Path(root).glob("*/*.npy")))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        path, (top, left) = Path(self.files[index]), torch.randint(SIDE - CROP, (2,)).tolist()
        image = torch.from_numpy(np.load(path))[:, top : top + CROP, left : left + CROP]
        return image.float() / 255, int(path.parent.name)


def train(root):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = torch.utils.data.DataLoader(Images(root), BATCH, shuffle=True, num_workers=1)
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU()]
    layers += [nn.Conv2d(64, 64, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 8)]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batches in [next(iter(loader))], loader:  # The first warms up.
        start = time.perf_counter()
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
        last = loss.item()
    print(json.dumps([time.perf_counter() - start, last]))


def report(link, images=IMAGES):
    from tests import slow_link

    with tempfile.TemporaryDirectory() as name:
        root, pixels = Path(name, "images"), np.random.default_rng(0)
        for number in range(images):
            (folder := root / str(number % 8)).mkdir(parents=True, exist_ok=True)
            np.save(
                folder / f"{number}.npy", pixels.integers(256, size=(3, SIDE, SIDE), dtype="u1")
            )
        # As the worker's Python, it puts the link in front of a plain name.
        python = Path(name, "python")
        slowed = shlex.join([*slow_link.launcher(*link), sys.executable])
        python.write_text(f'#!/bin/sh\nexec {slowed} "$@"\n')
        python.chmod(0o700)
        remote = ["-m", "remotedev", "run", "home/cpu", "--python", python, "--threads", "1"]
        remote += ["--no-cache", "--env", f"XDG_CACHE_HOME={name}"]

        def run(*launcher):
            command, start = [sys.executable, *launcher, __file__, root], time.perf_counter()
            env = os.environ | {"CUDA_VISIBLE_DEVICES": "0" if launcher else ""}
            done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=env)
            return *json.loads(done.stdout), time.perf_counter() - start

        with_data = [*remote, "--data", root]
        runs = {"Natively": [], "Without `--data`": remote}
        runs |= {"With `--data`, first run": with_data, "With `--data`, rerun": with_data}
        print(f"\n| {NAME} | The epoch | Ratio to native | The whole script |\n|---|---|---|---|")
        native = None
        for title, launcher in runs.items():
            seconds, loss, whole = run(*launcher)
            native = native or (seconds, loss)
            assert math.isclose(loss, native[1], rel_tol=1e-3), f"{title}: the loss differs"
            print(
                f"| {title} | {seconds:.1f} s | {seconds / native[0]:.2f} | {whole:.1f} s |",
                flush=True,
            )


if __name__ == "__main__":
    train(sys.argv[1])
