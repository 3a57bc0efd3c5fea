"""A `DataLoader` that has moved to the worker gives what it would give here."""

# ruff: noqa: F811

import collections
import dataclasses
import itertools
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import remotedev
from remotedev import cli

from ..storing import cache_in, storing  # noqa: F401
from ..support import assert_same, counting, host, run_command

pytestmark = [pytest.mark.remote_mode, pytest.mark.filterwarnings("error:a DataLoader of")]


class Files(data.Dataset):
    def __init__(self, root):
        self.files, self.scale = sorted(Path(root).glob("*.npy")), 1

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        noise = torch.rand(()).item() + random.random() + np.random.rand()
        return torch.from_numpy(np.load(self.files[index])) * self.scale + noise, index


class Stream(data.IterableDataset):
    def __init__(self, root):
        self.files = Files(root)

    def __iter__(self):
        for index in torch.randperm(len(self.files)).tolist():
            yield self.files[index]


class Lazy(data.Sampler):
    """Its draws alternate with the loop's."""

    def __iter__(self):
        return (int(torch.randint(24, ())) for _ in range(24))


@pytest.fixture
def root(storing, tmp_path):
    (root := tmp_path / "train").mkdir()
    for number in range(24):
        np.save(root / f"{number:02}.npy", np.full(2, number, np.float32))
    storing.push(root)
    return root


def epochs(loader, stops=(2, None), step=lambda loader: None):
    """All that a loop sees, which draws numbers of its own, and leaves one pass early."""
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(0)
    seen = []
    for epoch, stop in enumerate(stops):
        getattr(loader.sampler, "set_epoch", id)(epoch)
        for batch in itertools.islice(loader, stop):
            seen.append([host(batch), torch.rand(()), random.random(), np.random.rand()])
            step(loader)
        loader.dataset.scale = 2
    return seen, torch.rand(())


def assert_as_here(dev, make, **options):
    assert_same(epochs(dev.iterate(make()), **options), epochs(make(), **options), rtol=0, atol=0)


LOADERS = {
    "shuffled": lambda files, **more: DataLoader(files, 5, shuffle=True, **more),
    "own generator": lambda files, **more: DataLoader(
        files, 5, shuffle=True, generator=torch.Generator().manual_seed(1), **more
    ),
    "distributed": lambda files, **more: DataLoader(
        files, 5, sampler=data.DistributedSampler(files, 2, 1), drop_last=True, **more
    ),
    "lazy, unbatched": lambda files, **more: DataLoader(files, None, sampler=Lazy(), **more),
    "stream": lambda files, **more: DataLoader(Stream(files.files[0].parent), 5, **more),
}
PROCESSES = {
    "none": {},
    "two": {"num_workers": 2, "worker_init_fn": lambda number: random.seed(number)},
    "persistent": {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 3},
}


@pytest.mark.parametrize("processes", PROCESSES)
@pytest.mark.parametrize("kind", LOADERS)
def test_batches_and_random_streams_are_the_local_ones(storing, root, kind, processes):
    assert_as_here(storing, lambda: LOADERS[kind](Files(root), **PROCESSES[processes]))


def test_batches_do_not_cross_and_edits_do(storing, root):
    for path in root.iterdir():
        np.save(path, np.zeros(50_000, np.float32))
    loader = DataLoader(Files(root), 4, num_workers=1)
    moved = storing.iterate(loader)
    assert (len(moved), moved.dataset, moved.sampler) == (6, loader.dataset, loader.sampler)
    assert next(iter(moved))[0].device == storing
    np.save(root / "00.npy", np.full(50_000, 100, np.float32))
    with counting(storing) as grown:
        batches = list(moved)
    assert grown["bytes_sent"] + grown["bytes_received"] < 300_000
    assert batches[0][0][0].min() >= 100


def test_a_mapped_file_that_changes_between_passes(storing, root):
    moved = storing.iterate(DataLoader(np.load(root / "01.npy", mmap_mode="r"), 2))
    assert [batch.tolist() for batch in moved] == [[1, 1]]
    with open(root / "01.npy", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(5).tobytes())
    assert [batch.tolist() for batch in moved] == [[1, 5]]


def test_over_every_link(linked, tmp_path):
    (root := tmp_path / "data").mkdir()
    np.save(root / "0.npy", np.ones(2))
    with cache_in(tmp_path / "cache", linked):
        linked.push(root)
        assert_as_here(linked, lambda: DataLoader(Files(root), num_workers=1))


def test_paths_in_every_form(storing, root, monkeypatch):
    monkeypatch.chdir(root.parent)
    (root.parent / "alias").symlink_to(root)
    os.mkdir("code")
    names = [f"{root}/03.npy", "train/03.npy", "alias/03.npy", f"{root.parent}/alias/03.npy"]
    names += [f"{root.parent}/code/../train/03.npy"]
    literal = eval(f"lambda: {str(root / '03.npy')!r}")

    class Named(data.Dataset):
        split, paths, array = "train", (*names, *map(Path, names)), np.array(names)
        mapped = np.load(root / "03.npy", mmap_mode="r")[1:]

        def __getitem__(self, _):
            paths = [*self.paths, *self.array, literal()]
            is_copy = [os.stat(p).st_ino != original for p in paths]
            values = {float(np.load(p)[0]) for p in paths} | {float(self.mapped[0])}
            return all(is_copy), values, self.split, self.paths[0], self.paths[5]

    original = os.stat(root / "03.npy").st_ino
    [batch] = storing.iterate(DataLoader(Named(), None, sampler=[0]))
    assert batch == [True, {3}, "train", names[0], Path(names[0])]


def test_a_batch_keeps_its_classes_and_an_error_its_type(storing):
    Pair = collections.namedtuple("Pair", "x names")

    @dataclasses.dataclass(slots=True)
    class Batch:
        pair: Pair
        more: collections.OrderedDict

    class Bad(Exception):
        pass

    def collate(numbers):
        if numbers == [2]:
            raise Bad("sample 2")
        pair = Pair(torch.tensor(numbers), np.array(["a"]))
        return Batch(pair, collections.OrderedDict(z=1, a=np.ones(1)))

    batches = iter(storing.iterate(DataLoader(range(4), collate_fn=collate, num_workers=1)))
    first, _ = next(batches), next(batches)
    assert (type(first), first.pair.x.device, first.pair.names[0]) == (Batch, storing, "a")
    assert list(first.more.items()) == [("z", 1), ("a", np.ones(1))]
    with pytest.raises(Bad, match="sample 2"):
        next(batches)
    assert [batch.pair.x.item() for batch in batches] == [3]


@pytest.mark.parametrize("processes", [0, 1])
def test_a_bad_first_sample_does_not_keep_a_loader_here(storing, processes):
    loader = DataLoader([0, 1], collate_fn=lambda n: (1 / n[0], os.getcwd()), num_workers=processes)
    batches = iter(storing.iterate(loader))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    with counting(storing) as grown:
        assert [value for value, _ in batches] == [1]
    assert grown["messages"]


def holding(**attributes):
    def make(root):
        vars(files := Files(root)).update(attributes)
        return files

    return make


class OwnGenerator(Files):
    def __init__(self, root):
        super().__init__(root)
        self.generator = random.Random(0)

    def __getitem__(self, index):
        return super().__getitem__(index), self.generator.random()


class OnlyHere(Files):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample, sys.is_the_client


class ReadsVariable(Files):
    def __getitem__(self, index):
        return super().__getitem__(index), len(os.environ.get("PYTEST_CURRENT_TEST", ""))


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (holding(lock=threading.Lock()), {}, "cannot be pickled"),
        (holding(labels=os.devnull), {}, "names '/dev/null', which has no copy"),
        (OwnGenerator, {}, "loading changes its data set"),
        (ReadsVariable, {}, r"reads \$PYTEST_CURRENT_TEST"),
        (OnlyHere, {}, "failed on the worker"),
        (OnlyHere, PROCESSES["persistent"], "failed on the worker"),
    ],
)
def test_a_loader_that_cannot_move_says_why_once(storing, root, monkeypatch, make, options, reason):
    monkeypatch.setattr(sys, "is_the_client", True, raising=False)

    class Fresh(data.Subset):
        """Each class has its say."""

    def loader():
        return DataLoader(Fresh(make(root), range(24)), 5, shuffle=True, **options)

    with pytest.warns(RuntimeWarning, match=reason) as said:
        assert_as_here(storing, loader)
    # From 3.12 on, Python itself warns when a process that has threads forks.
    assert len([warning for warning in said if "use of fork()" not in str(warning.message)]) == 1
    assert next(iter(storing.iterate(loader())))[-1].device == storing


def test_other_loaders_that_stay_here(storing, root):
    class Twice(DataLoader):
        def __iter__(self):
            return itertools.chain(super().__iter__(), super().__iter__())

    class Eager(Stream):
        def __iter__(self):
            return iter(torch.randperm(3))

    shared = holding(epoch=torch.zeros(()).share_memory_())(root)
    loaders = {
        "an __iter__ of its own": Twice(range(3)),
        "must use yield": DataLoader(Eager(root)),
        "DataPipe": DataLoader(data.datapipes.iter.IterableWrapper(range(3))),
        "share memory": DataLoader(shared, 24, num_workers=1),
        "for writing": DataLoader(np.load(root / "01.npy", mmap_mode="r+")),
        "remote tensor": DataLoader(torch.ones(3, device=storing)),
        "holds a collections.deque": DataLoader(range(3), collate_fn=collections.deque),
    }
    for reason, loader in loaders.items():
        with pytest.warns(RuntimeWarning, match=reason):
            assert len(list(storing.iterate(loader))) == len(list(loader))
    with pytest.warns(RuntimeWarning, match="a thread loads it"), ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(list, storing.iterate(DataLoader(range(3)))).result()) == 3


def test_a_loop_that_changes_its_data_set(storing, root):
    def grow(loader):
        loader.dataset.scale += 1

    with pytest.warns(RuntimeWarning, match="the loop changes its data set"):
        assert_as_here(storing, lambda: DataLoader(Files(root), 5), step=grow)
    large = holding(table=torch.zeros(10**6))(root)

    def passing_change(loader):
        for number, (values, _) in enumerate(loader):
            large.scale = 100 if number == 5 else 1
            yield int(values.max()) > 1000

    seen = passing_change(storing.iterate(DataLoader(data.Subset(large, range(24)), 2)))
    with pytest.warns(RuntimeWarning, match="a DataLoader of Subset"):
        assert list(seen) == [number == 6 for number in range(12)]


def test_ctrl_c_loses_no_batch(storing, tmp_path):
    # It is made in the worker's copy, since a file of ours would bring the loader here.
    client, resumed = os.getpid(), os.path.join(storing.push(tmp_path), "resumed")

    def collate(numbers):
        while numbers == [1] and not os.path.exists(resumed):
            time.sleep(0.01)
        return numbers[0]

    batches = iter(storing.iterate(DataLoader(range(40), collate_fn=collate, num_workers=1)))
    seen = [next(batches)]
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (client, signal.SIGINT)).start()
        next(batches)
    open(resumed, "w").close()
    assert [*seen, *batches] == list(range(40))


@pytest.mark.slow
def test_a_lost_worker_ends_the_wait(other, tmp_path):
    def collate(_):
        os.kill(os.getppid(), signal.SIGKILL)
        signal.pause()

    with remotedev.spawn("doomed", env={"XDG_CACHE_HOME": tmp_path}):
        loader = DataLoader(range(4), collate_fn=collate, num_workers=1)
        with pytest.raises(remotedev.WorkerLost):
            list(remotedev.RemoteDevice("doomed").iterate(loader))


SCRIPT = """
import glob, os, numpy as np, torch
from remotedev import RemoteDevice
from torch.utils.data import DataLoader

class Files(torch.utils.data.Dataset):
    def __init__(self, root):
        self.files = sorted(glob.glob(root + "/*.npy"))
    def __len__(self):
        return len(self.files)
    def __getitem__(self, index):
        return np.load(open(self.files[index], "rb"))  # Python hides the warning about this.

for dataset in Files("train"), Files("other"), [np.ones(2)]:
    batches = list(DataLoader(dataset, 8, shuffle=True, num_workers=1, pin_memory=True))
    print(batches[0].device, torch.cat(batches).sum().item())
RemoteDevice("cuda:0").run(torch.save, torch.ones(1).cuda(), os.path.abspath("saved.pt"))
"""


@pytest.mark.slow
def test_an_unchanged_script(root, tmp_path):
    for name, value in ("other", 1), ("far=away", 2):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "0.npy", np.full(2, value, np.float32))
    flags = ["--data", "train/", "local/cpu", "--data", f"other={tmp_path}/far=away"]
    flags += ["--env", f"XDG_CACHE_HOME={tmp_path}/cache"]
    done = run_command(
        [sys.executable, "-m", "remotedev", "run", *flags, "-c", SCRIPT], cwd=tmp_path
    )
    assert (done.stdout, done.stderr) == ("cuda:0 552.0\ncuda:0 4.0\ncpu 2.0\n", "")
    assert torch.load(tmp_path / "saved.pt") == 1


def test_folders_that_run_refuses(tmp_path, capsys):
    for folders in ["missing"], [f"{tmp_path}="], [tmp_path, tmp_path.parent]:
        assert cli.main(["run", *(f"--data={each}" for each in folders), "local/cpu"]) == 1
        assert "--data" in capsys.readouterr().err
