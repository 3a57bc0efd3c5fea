"""The same programs in one Ray actor. Its user writes a method for each thing that it does."""

import contextlib
import os
import secrets
import tempfile

import torch

from remotedev.worker.host.malloc import keep_freed_memory

from . import programs
from .baselines import BULK_BYTES


class _Actor:
    def __init__(self):
        keep_freed_memory()
        torch.set_num_threads(1)

    def hold(self, make):
        self.held = make()

    def add_one(self):
        self.held = self.held + 1

    def total(self):
        return self.held.sum().item()

    def step(self):
        return self.held.step().item()

    def upload(self, array):
        self.held = torch.from_numpy(array.copy())

    def download(self):
        return self.held.numpy()


class Programs:
    def __init__(self, ray):
        self._actor, self._get = ray.remote(_Actor).remote(), ray.get

    def adds(self):
        def run():
            self._actor.hold.remote(lambda: torch.zeros(16))
            for _ in range(1000):
                self._actor.add_one.remote()
            return self._get(self._actor.total.remote())

        return run

    def reads(self):
        self._actor.hold.remote(lambda: torch.ones(16))
        return lambda: [self._get(self._actor.total.remote()) for _ in range(200)][-1]

    def _training(self, make, count):
        self._actor.hold.remote(make)
        return programs.repeat(lambda: self._get(self._actor.step.remote()), count)

    def mlp(self):
        return self._training(
            lambda: programs.Trainer(programs.mlp(), programs.mlp_batch("cpu")), programs.MLP_STEPS
        )

    def transformer(self):
        return self._training(lambda: programs.transformer_trainer("cpu"), 3)

    def bulk(self):
        data = torch.ones(BULK_BYTES, dtype=torch.uint8).numpy()

        def run():
            self._actor.upload.remote(data)
            return int(self._get(self._actor.download.remote()).copy()[-1])

        return run


@contextlib.contextmanager
def started():
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()  # Or Ray saves one in the home folder.
    import ray

    with tempfile.TemporaryDirectory() as folder:
        ray.init(
            num_cpus=1,
            include_dashboard=False,
            object_store_memory=4 * BULK_BYTES,
            logging_level="error",
            _temp_dir=folder,
        )
        try:
            yield Programs(ray)
        finally:
            ray.shutdown()
