"""A library that takes a model off its remote device is announced, whichever library it is."""

import importlib
import sys
import warnings

import pytest
import torch

pytestmark = pytest.mark.remote_mode

LIBRARY = """
def prepare(model, device):
    return to(model, device)

def to(model, device):
    return model.to(device)

def enable_offloading(model, device):
    return prepare(model, device)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "unheard_of.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("unheard_of")
    del sys.modules["unheard_of"]


@pytest.mark.parametrize("is_local", [True, False])
def test_the_warning_names_the_library_and_the_users_line(dev, other, library, is_local):
    there = "cpu" if is_local else other
    model = torch.nn.Sequential(torch.nn.Linear(1, 1)).to(dev)
    with pytest.warns(UserWarning, match=f"unheard_of is moving .* {dev} to {there}") as caught:
        library.prepare(model, there)
    assert [each.filename for each in caught] == [__file__]


def test_moves_that_the_user_asked_for_are_quiet(dev, library):
    model = torch.nn.Linear(1, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for move in torch.nn.Module.to, library.to, library.enable_offloading:
            assert move(library.prepare(model, dev), "cpu").weight.is_cpu
        assert library.prepare(model.to(dev), torch.half).weight.device == dev
