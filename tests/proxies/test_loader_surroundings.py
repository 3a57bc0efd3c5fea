"""Loading on a worker sees the client's files, settings and environment, or else comes back."""

# ruff: noqa: F811

import ctypes
import itertools
import json
import multiprocessing
import os
import random
import sqlite3
import tempfile
import warnings
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence
from torch.utils import data
from torch.utils.data import DataLoader

from remotedev import cli
from remotedev.proxies.data import loaders, stored
from remotedev.tensors import targets

from ..storing import storing  # noqa: F401
from ..support import host

pytestmark = [pytest.mark.remote_mode, pytest.mark.filterwarnings("error:a DataLoader of")]
either = pytest.mark.parametrize("processes", [0, 2])


@pytest.fixture
def root(storing, tmp_path, monkeypatch):
    (root := tmp_path / "train").mkdir()
    for number in range(12):
        (root / str(number)).write_text(str(number))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loaders, "_said", set())
    storing.push(root)
    return root


class Calls(data.Dataset):
    def __init__(self, root, function):
        self.root, self.function, self.offset = str(root), function, 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.function(Path(self.root, str(index))), random.random() + self.offset


class Stream(data.IterableDataset):
    def __init__(self, *args):
        self.calls = Calls(*args)

    def __iter__(self):
        for index in torch.randperm(12).tolist():
            yield self.calls[index]


def seen(loader, passes=(None,), step=lambda loader, number: None):
    torch.manual_seed(0)
    random.seed(0)
    found = []
    for stop in passes:
        for batch in itertools.islice(loader, stop):
            found.append(repr((host(batch), random.random())))
            step(loader, len(found))
    return found, torch.rand(()).item()


def assert_comes_back(dev, reason, make, **options):
    with pytest.warns(RuntimeWarning, match=reason) as said:
        there = seen(dev.iterate(make()), **options)
    assert sum("DataLoader of" in str(each.message) for each in said) == 1
    assert there == seen(make(), **options)


def label(path):
    beside = path.parent.with_name("labels") / path.name
    return int(beside.read_text()) if beside.exists() else -1


@either
@pytest.mark.parametrize("kind", [Calls, Stream])
def test_a_late_sample_with_a_file_outside(storing, root, kind, processes):
    def make():
        return DataLoader(kind(root, label), num_workers=processes)

    assert seen(storing.iterate(make())) == seen(make())
    (root.parent / "labels").mkdir()
    (root.parent / "labels" / "11").write_text("7")
    assert_comes_back(storing, "looks for .*labels/11", make)


def test_processes_that_come_back_keep_their_past(storing, root):
    """Their random streams have run for a pass, and they have the data set as it was then."""
    (root.parent / "labels").mkdir()
    (root.parent / "labels" / "11").write_text("7")

    def make():
        return DataLoader(Calls(root, label), num_workers=1, persistent_workers=True)

    def step(loader, number):
        loader.dataset.offset = number

    assert_comes_back(storing, "looks for", make, passes=(2, None, 3), step=step)


@either
def test_loading_sees_our_own_paths(storing, root, processes):
    (root / "index.json").write_text(json.dumps({f"{root}/{n}": n for n in range(12)}))
    (root.parent / "alias").symlink_to(root)

    def facts(path):
        with open(path.parent / "index.json") as file, tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "draft").write_text("")
            known = json.load(file)[str(path.resolve())], file.name
        entries = sorted(entry.path for entry in os.scandir(path.parent))
        return *known, zlib.crc32(bytes(path)), os.path.abspath("train"), entries[0]

    for folder in root, "alias":
        loader = DataLoader(Calls(folder, facts), 6, num_workers=processes)
        assert seen(storing.iterate(loader)) == seen(loader)


def test_a_compiled_reader_that_misses_in_silence(storing, root):
    def size(path):
        try:
            return len(torch.UntypedStorage.from_file(str(path), False, 1))
        except RuntimeError:
            return -1

    def hidden(path):  # The worker shares our disk, so this stands for a path that it lacks.
        return size(path.with_name("missing"))

    assert_comes_back(storing, "compiled code", lambda: DataLoader(Calls(root, hidden), 6))


@either
def test_files_that_loading_writes_are_ours(storing, root, processes):
    def cached(path):
        if (is_hit := path.with_suffix(".cache").exists()) or int(path.name) < 6:
            return is_hit
        return bool(path.with_suffix(".cache").write_text(""))

    loader = storing.iterate(DataLoader(Calls(root, cached), 3, num_workers=processes))
    with pytest.warns(RuntimeWarning, match="it writes"):
        hits = [sum(int(batch[0].sum()) for batch in loader) for _ in range(2)]
    assert (hits, len(list(root.glob("*.cache")))) == ([0, 6], 6)


def test_a_database_is_read_there_and_written_here(storing, root):
    def run(statement):
        def function(path):
            connection = sqlite3.connect(path.with_name("db"), isolation_level=None)
            try:
                return len(connection.execute(statement).fetchall())
            finally:
                connection.close()

        return function

    run("CREATE TABLE log (n)")(root / "0")
    list(storing.iterate(DataLoader(Calls(root, run("SELECT * FROM log")), 6)))
    with pytest.warns(RuntimeWarning, match="a DataLoader of"):
        list(storing.iterate(DataLoader(Calls(root, run("INSERT INTO log VALUES (1)")), 6)))
    assert run("SELECT * FROM log")(root / "0") == 12


def test_a_file_that_is_rewritten_within_a_pass(storing, root):
    def make():
        (root / "11").write_text("0")
        return DataLoader(Calls(root, lambda path: path.read_text()), 2)

    def step(_, number):
        (root / "11").write_text(str(number))

    assert_comes_back(storing, "changed during a pass", make, step=step)


def test_loading_that_changes_a_large_data_set_late(storing, root):
    class Counting(Calls):
        def __getitem__(self, index):
            self.bad += [index] * (index == 9)
            return index

    vars(dataset := Counting(root, None)).update(bad=[], large=list(range(100_000)))
    with pytest.warns(RuntimeWarning, match="loading changes"):
        assert [int(batch) for batch in storing.iterate(DataLoader(dataset))] == list(range(12))
    assert dataset.bad == [9]


@pytest.mark.parametrize(
    "shared",
    [
        lambda: torch.zeros(12).share_memory_(),
        lambda: torch.zeros(12).share_memory_().numpy(),
        lambda: np.frombuffer(multiprocessing.RawArray(ctypes.c_double, 12)),
    ],
)
def test_processes_fill_shared_memory(storing, root, shared):
    filled = shared()
    dataset = Calls(root, lambda path: filled.__setitem__(int(path.name), 1) or 0)
    with pytest.warns(RuntimeWarning, match="share memory"):
        list(storing.iterate(DataLoader(dataset, 6, num_workers=1)))
    assert filled.sum() == 12


def test_a_generator_of_both_the_loader_and_its_data_set(storing, root):
    def make():
        own = torch.Generator().manual_seed(1)
        dataset = Calls(root, lambda _: torch.rand((), generator=own))
        return DataLoader(dataset, 6, shuffle=True, generator=own, num_workers=1)

    assert seen(storing.iterate(make()), (None, None)) == seen(make(), (None, None))


@either
def test_settings_of_the_process(storing, root, processes):
    def outcomes(_):
        with pytest.raises(FloatingPointError):
            np.float64(1) / 0
        with pytest.raises(UserWarning):
            warnings.warn("corrupt", stacklevel=1)
        return 1

    with np.errstate(all="raise"), warnings.catch_warnings():
        warnings.filterwarnings("error", "corrupt")
        assert list(storing.iterate(DataLoader(Calls(root, outcomes), 6, num_workers=processes)))


def test_a_variable_and_the_hash_of_a_string(storing, root, monkeypatch):
    monkeypatch.setenv("LATE", "5")
    expands = Calls(root, lambda _: os.path.expandvars("$LATE"))
    assert_comes_back(storing, r"reads \$LATE", lambda: DataLoader(expands, 6, num_workers=1))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # With one PYTHONHASHSEED at both ends, it may move.
        loader = DataLoader(Calls(root, lambda path: hash(path.name)), 6)
        assert seen(storing.iterate(loader)) == seen(loader)


def test_a_batch_that_the_script_takes_to_be_on_the_cpu(storing, root):
    loader = DataLoader(Calls(root, lambda path: int(path.name) % 3 + 1), 4)
    [(lengths, _), *_] = loaders.begin(loader, targets.resolve(storing.index), is_asked_for=False)
    assert (lengths.device, type(lengths.to(storing))) == (storing, torch.Tensor)
    assert torch.arange(0, 8, 2)[lengths].tolist() == [2, 4, 6, 2]
    assert ((lengths - 1) * torch.ones(4)).tolist() == [0, 1, 2, 0]
    assert np.asarray(lengths).tolist() == lengths.numpy().tolist() == [1, 2, 3, 1]
    packed = pack_padded_sequence(torch.ones(4, 3, device=storing), lengths, True, False)
    assert (packed.batch_sizes.tolist(), type(packed.data)) == ([4, 2, 1], torch.Tensor)
    lengths.to(storing).zero_()
    noise = [torch.manual_seed(0) and torch.randint_like(x, 99) for x in (lengths, lengths.cpu())]
    assert noise[0].tolist() == noise[1].tolist()
    lengths += torch.arange(4)
    assert lengths.tolist() == [1, 3, 5, 4]
    with pytest.raises(ValueError, match="read-only"):
        lengths.numpy()[0] = 0
    with pytest.raises(RuntimeError, match="--data"):
        torch.stack([lengths, torch.ones(4), torch.ones(4, device=storing)])


def test_such_a_batch_is_a_tensor_to_everything_else(storing, root):
    def collate(_):
        return SimpleNamespace(x=torch.ones(2), packed=pack_sequence([torch.ones(2, 1)]))

    loader = DataLoader(Calls(root, str), 12, collate_fn=collate)
    [batch] = loaders.begin(loader, targets.resolve(storing.index), is_asked_for=False)
    assert (batch.x + torch.ones(2)).tolist() == storing.run(torch.mul, batch.x, 2).tolist()
    assert torch.nn.RNN(1, 3).to(storing)(batch.packed.to(storing))[0].data.shape == (2, 3)
    torch.save(batch.x, "saved.pt")
    assert (type(torch.load("saved.pt")), repr(batch.x)[:7]) == (torch.Tensor, "tensor(")
    (batch.x.requires_grad_() * 3).sum().backward()
    assert batch.x.grad.tolist() == [3, 3]


def test_a_launcher_of_one_word_is_no_host(monkeypatch):
    def connect(name, where, **options):
        raise LookupError(where)

    monkeypatch.setattr(stored.workers, "connect", connect)
    for words, expected in (["--", "sh"], ["env", "sh"]), (["gpubox"], "ssh://gpubox"):
        with pytest.raises(LookupError) as raised:
            cli.main(["cache", *words])
        assert raised.value.args == (expected,)
