"""Between different Pythons, code goes as source. `--worker-python` makes them really differ."""

import importlib
import sys

import pytest
import torch

from remotedev import RemoteError, RemoteModule
from remotedev.tensors import targets

from ..support import assert_same

PROJECT = """
import collections, dataclasses, enum, functools, math
import torch
from torch import nn

Pair = collections.namedtuple("Pair", "left right", defaults=[5])

class Kind(enum.Enum):
    SMALL = 1

@dataclasses.dataclass(frozen=True, order=True)
class Config:
    width: int
    names: list = dataclasses.field(default_factory=list)
    extra: dataclasses.InitVar[int] = 0

    def __post_init__(self, extra):
        self.names.append(extra)

def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)
    return wrapper

class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.__scale = 3

    @doubled
    def forward(self, x):
        return sum([super(Net, self).forward(x) * self.__scale + n for n in range(2)])

def records():
    config = dataclasses.replace(Config(2, extra=7), width=3, extra=8)
    same = Config(1) == Config(1) < Config(2)
    return repr(config), same, Pair(1)._replace(left=math.floor(2.5))[:], Kind(1).name

def adders(n):
    return lambda x: x + n, lambda x: x - n, lambda x, f=lambda y: y * 10: f(x) * n

def edited():
    return 1
"""


@pytest.fixture
def project(dev, tmp_path, monkeypatch):
    monkeypatch.setattr(targets.resolve(dev).session.facts, "python", "3.99.0")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "travelling.py").write_text(PROJECT)
    yield importlib.import_module("travelling")
    del sys.modules["travelling"]


def test_functions_and_classes_go_as_source(dev, project):
    assert dev.run(project.records) == project.records()
    assert [dev.run(add, 5) for add in project.adders(2)] == [7, 3, 100]
    net, x = project.Net(), torch.randn(2, 3)
    assert_same(RemoteModule(net, dev)(x), net(x))


def test_a_notebooks_cells_go_as_source(dev, project, monkeypatch):
    from IPython.core.compilerop import CachingCompiler

    cell, names = "import math\ndef root(x):\n    return math.sqrt(x)\n", {"__name__": "__main__"}
    compiler = CachingCompiler()
    filename = compiler.cache(cell)
    tree = compiler.ast_parse(cell, filename)
    for statement in tree.body:
        exec(compiler(type(tree)([statement], []), filename, "exec"), names)
    assert dev.run(names["root"], 9) == 3


def test_code_with_no_source_or_an_edited_one_is_refused(dev, project, tmp_path):
    (tmp_path / "travelling.py").write_text(PROJECT.replace("return 1", "return 22"))
    for function in eval("lambda: 1"), project.edited:
        with pytest.raises(RemoteError, match=r"has no source for it, or was edited.*setup"):
            dev.run(function)
