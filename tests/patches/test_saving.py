"""`torch.save` never costs the earlier file."""

import collections
import io
import os
import signal
import stat

import cloudpickle
import pytest
import torch

import remotedev
from remotedev import RemoteDevice, WorkerLost

from ..support import assert_same, bad_lookup


class During:
    """Acts while it is being pickled."""

    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return list, ()


@pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_module": cloudpickle}]
)
def test_a_failed_save_leaves_the_earlier_file_and_nothing_else(dev, tmp_path, options):
    path, good = tmp_path / "checkpoint", {"w": torch.ones(2, device=dev)}
    torch.save(good, path)
    failed = bad_lookup(dev)
    for state in good, good | {"loss": [failed]}:  # A pending error, then one that was raised.
        with pytest.raises(IndexError):
            torch.save(state, path, **options)
    with pytest.raises(KeyboardInterrupt):
        torch.save([good, During(lambda: signal.raise_signal(signal.SIGINT))], path, **options)
    assert_same(torch.load(path), good)
    assert os.listdir(tmp_path) == ["checkpoint"]
    bad_lookup(dev)
    torch.save(torch.ones(1), io.BytesIO())  # It has nothing to do with the worker.
    with pytest.raises(IndexError):
        dev.synchronize()


def test_so_does_a_lost_worker(tmp_path):
    torch.save(1, path := tmp_path / "last.pt")
    with remotedev.spawn("brief") as worker, pytest.raises(WorkerLost):
        weight = torch.ones(2, device=RemoteDevice("brief"))
        torch.save([weight, During(lambda: os.kill(worker.pid, signal.SIGKILL))], path)
    assert torch.load(path) == 1


def test_an_object_is_asked_for_its_state_once(dev):
    class Draining(collections.deque):
        def __reduce__(self):
            return list, (), None, (self.popleft() for _ in range(len(self)))

    torch.save(Draining([1, 2]), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False) == [1, 2]


def test_links_modes_pipes_and_errors_are_as_with_torch_alone(dev, tmp_path):
    x, path = torch.ones(2, device=dev), tmp_path / "real.pt"
    torch.save(0, path)
    path.chmod(0o640)
    (tmp_path / "soft.pt").symlink_to(path)
    torch.save(x, tmp_path / "soft.pt")
    assert (tmp_path / "soft.pt").is_symlink()
    assert (stat.S_IMODE(path.stat().st_mode), torch.load(path).tolist()) == (0o640, [1, 1])
    os.link(path, tmp_path / "hard.pt")
    torch.save(x * 2, f=tmp_path / "hard.pt")
    assert torch.load(path).tolist() == [2, 2]

    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        torch.save(x, pipe)
        assert torch.load(io.BytesIO(reader.read())).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match=r"Parent directory .*absent does not exist"):
        torch.save(x, tmp_path / "absent" / "file")
