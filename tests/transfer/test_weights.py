"""Weights that need not cross the link: those of the hub, and those that come back unchanged."""

import copy
import io
import os
import shutil
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import remotedev
from remotedev import RemoteDevice
from remotedev.session.compression import Compressor
from remotedev.transfer import hub_fetches

from .. import mock_hub
from ..support import assert_same, bad_lookup, counting
from . import test_narrow_links


def connected(**options):
    """A busy machine would seem to have a slow link, and compression would change the counts."""
    with mock.patch.object(Compressor, "measure"):
        return test_narrow_links.connected(**options)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    cache = tmp_path_factory.mktemp("laptop")
    with mock_hub.serving(cache) as server:
        endpoint = server.url.replace("//", "//user:secret@")
        with mock.patch.dict(os.environ, HF_HUB_CACHE=str(cache), HF_ENDPOINT=endpoint):
            yield server


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("worker")


def be_patient(seconds=600):
    """On the worker, so that no result depends on this machine's load."""
    (hub,) = (m for name, m in sys.modules.items() if name.endswith(".worker.transfer.hub"))
    hub._FIND_SECONDS = hub._CHUNK_SECONDS = hub._SILENT_SECONDS = seconds
    sys.modules[hub.RangeReader.__module__]._IDLE_SECONDS = seconds


@pytest.fixture(scope="module")
def far(hub, home):
    env = {"HF_HUB_CACHE": home / "hub", "HF_TOKEN": "secret", "HF_ENDPOINT": ""}
    env |= {"HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
    with connected(name="far", cache=home / "weights", env=env):
        dev = RemoteDevice("far")
        dev.run(be_patient)
        yield dev


def fresh_model(rows=1200):
    """Each has values of its own. Its embedding is more than one chunk."""
    torch.seed()
    return nn.Sequential(nn.Embedding(rows, 500), nn.Linear(500, 300)).requires_grad_(False)


def published(hub, repo, name="unet/my model.safetensors", rows=1200):
    model, path = fresh_model(rows), mock_hub.snapshot(hub.cache, repo) / name
    path.parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(model.state_dict(), path)
    return model


def moved(dev, model, *target):
    """The share of its bytes that was sent. The values are read in a way that must download."""
    expected = copy.deepcopy(model).to("cpu", *target).state_dict()
    with counting(dev) as grown:
        state = model.to(dev, *target).state_dict()
        dev.synchronize()
    assert_same({k: v.clone() for k, v in state.items()}, dict(expected), rtol=0, atol=0)
    return grown["bytes_sent"] / sum(value.nbytes for value in expected.values())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("unet/my model.safetensors", torch.float32),
        ("model.safetensors", torch.bfloat16),
        ("pytorch_model.bin", torch.float32),
    ],
)
def test_the_worker_fetches_hub_weights_without_credentials(far, hub, name, dtype):
    repo = f"org/{name[0]}"
    model = published(hub, repo, name)
    (mock_hub.snapshot(hub.cache, repo) / "damaged.safetensors").write_bytes(b"\xff" * 99)
    hub.requests.clear()
    assert moved(far, copy.deepcopy(model), dtype) < 0.02
    assert "secret" not in str(hub.requests)
    assert not any("Authorization" in headers for _, headers in hub.requests)
    assert sum(not path.startswith("/cdn") for path, _ in hub.requests) == 1
    hub.requests.clear()
    assert moved(far, model, dtype) < 0.02
    assert not hub.requests


def test_chunks_share_connections(far, hub):
    hub.connections.clear()
    assert moved(far, published(hub, "org/long", rows=40_000)) < 0.02
    assert len(hub.connections) <= 16


def test_only_the_edited_part_is_uploaded(far, hub):
    model = published(hub, "org/edited")
    model[0].weight = nn.Parameter(torch.cat([model[0].weight, torch.ones(3, 500)]))
    model[1].weight[200, 7] += 1
    assert 0.29 < moved(far, model) < 0.32


def test_a_cache_folder_of_the_programs_own_is_searched(far, hub, tmp_path):
    model = published(hub, "org/elsewhere")
    shutil.copytree(hub.cache / "models--org--elsewhere", tmp_path / "models--org--elsewhere")
    with mock.patch.dict(os.environ, HF_HUB_CACHE=str(tmp_path / "empty")):
        load_file(next(tmp_path.rglob("*.safetensors")))
        assert moved(far, model) < 0.02


@pytest.mark.parametrize("fault", ["gated", "breaks", "lies"])
def test_a_faulty_hub_costs_only_the_upload(far, hub, fault):
    hub.faults[f"org/{fault}"] = fault
    assert 1 < moved(far, published(hub, f"org/{fault}")) < 1.02
    assert moved(far, published(hub, f"org/after-{fault}")) < 0.02


def test_a_hub_that_failed_is_tried_again(far, hub, monkeypatch):
    monkeypatch.setattr(hub_fetches, "_RETRY_SECONDS", -1)
    model, hub.faults["org/mended"] = published(hub, "org/mended"), "breaks"
    assert moved(far, model[1]) > 1
    hub.faults.clear()
    assert moved(far, model[0]) < 0.02


def test_an_offline_worker_uses_only_its_own_hub_cache(far, hub, home):
    models = [published(hub, f"org/{name}") for name in ("shared", "absent")]
    shutil.copytree(hub.cache / "models--org--shared", home / "hub/models--org--shared")
    hub.requests.clear()
    far.run(lambda: os.environ.update(HF_HUB_OFFLINE="1"))
    try:
        assert moved(far, models[0]) < 0.02
        assert moved(far, models[1]) > 1
    finally:
        far.run(lambda: os.environ.update(HF_HUB_OFFLINE="0"))
    assert not hub.requests


@pytest.mark.filterwarnings("ignore:in-place writes")
def test_an_upload_that_a_late_error_skips_spoils_no_other(far, hub):
    first, second = published(hub, "org/skipped"), published(hub, "org/next")
    there = copy.deepcopy(first).to_empty(device=far)
    bad_lookup(far)
    there.load_state_dict(first.state_dict())
    with pytest.raises(IndexError):
        far.synchronize()
    assert moved(far, second) < 0.02


@pytest.mark.slow
def test_a_silent_hub_is_given_up_and_a_model_larger_than_the_cache_gains(hub, tmp_path):
    """They share their workers, which are slow to start."""
    env = {"HF_HUB_CACHE": tmp_path, "HF_ENDPOINT": hub.url, "REMOTEDEV_CACHE_MB": 2}
    layers = nn.Sequential(*(nn.Linear(160, 160, bias=False) for _ in range(24)))
    shares = []
    for fault in "silent", "stalls":
        hub.faults[f"org/{fault}"] = fault
        with connected(cache=tmp_path / "weights", env=env):
            dev = RemoteDevice("narrow")
            layers[0].weight.data += 1  # To make room for it must not evict what comes next.
            shares.append(moved(dev, copy.deepcopy(layers)))
            dev.run(be_patient, 0.3)
            assert moved(dev, published(hub, f"org/{fault}")) > 1
    assert shares[0] > 1
    assert shares[1] < 0.4
    assert sum(map(os.path.getsize, (tmp_path / "weights").iterdir())) <= 2_000_000


def there_and_back(dev, model, change=lambda: None):
    """The shares of its bytes that were sent and received."""
    size = sum(p.nbytes for p in model.parameters())
    with counting(dev) as grown:
        model.to(dev)
        change()
        expected = remotedev.fetch([p.double().sum() for p in model.parameters()]).result()
        model.cpu()
    assert_same([p.double().sum() for p in model.parameters()], expected, rtol=1e-12, atol=0)
    return tuple(round(grown[name] / size, 1) for name in ("bytes_sent", "bytes_received"))


def test_unchanged_weights_cross_once_each_way(far):
    model = fresh_model(rows=1201)  # Only so many models of one shape are cached.
    assert there_and_back(far, model) == (1, 1)
    assert there_and_back(far, model) == (0, 0)
    assert there_and_back(far, model, lambda: model[1].weight.data.add_(1)) == (0, 0.2)
    assert there_and_back(far, model) == (0.2, 0)
    assert there_and_back(far, model) == (0, 0)


def test_weights_that_have_changed_many_times_settle_in_the_cache(far):
    model = fresh_model(rows=33)
    for _ in range(4):
        there_and_back(far, model, lambda: model[1].weight.data.add_(1))
    assert [there_and_back(far, model) for _ in range(3)][-1] == (0, 0)


@pytest.mark.parametrize("spoil", [torch.Tensor.zero_, lambda x: x.untyped_storage().resize_(0)])
def test_a_change_to_our_own_copy_does_not_reach_the_download(far, spoil):
    model = fresh_model().to(far).cpu()
    ours = model[1].weight.data
    assert there_and_back(far, model, lambda: spoil(ours))[1] == 0.2


def test_hub_weights_come_back_from_the_hubs_files(far, hub):
    model = published(hub, "org/back")
    assert there_and_back(far, copy.deepcopy(model)) == (0, 0)
    expected, state = copy.deepcopy(model.state_dict()), model.to(far).state_dict()
    with counting(far) as grown:
        torch.save(state, file := io.BytesIO())
    assert grown["bytes_received"] < 20_000
    assert_same(torch.load(io.BytesIO(file.getvalue()), "cpu"), expected, rtol=0, atol=0)
    shutil.rmtree(hub.cache / "models--org--back")
    assert_same(model.cpu().state_dict(), expected, rtol=0, atol=0)
