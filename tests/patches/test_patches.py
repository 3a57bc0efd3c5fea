"""The table of patches, and the use of torch's other private names."""

import ast
import functools
import importlib
import itertools
import multiprocessing.reduction
import re
import sys
from operator import attrgetter

import pytest
import torch

from remotedev import RemoteError
from remotedev.cuda_mode import table as cuda_table
from remotedev.patches import table
from remotedev.protocol.internals import private

from ..support import ROOT, run_script

SOURCES = {
    path.relative_to(ROOT / "remotedev").as_posix(): path.read_text()
    for path in (ROOT / "remotedev").rglob("*.py")
}
MAY_USE_PRIVATE_NAMES = {
    "protocol/internals.py",
    "protocol/compiling.py",
    "internals.py",
    "links/rpc/link.py",
}
PRIVATE_NAMES = {
    name for text in SOURCES.values() for name in re.findall(r'private\(\s*"(torch[\w.]+)"', text)
}
TARGETS = {
    f"{module}:{path}": (module, path)
    for patch in (*table.PATCHES, *cuda_table.PATCHES)
    for module, path in patch.places()
    if not patch.may_add
}


def is_of_a_library(target):
    return target.split(":")[0].split(".")[0] not in ("torch", *sys.stdlib_module_names)


def assert_exists(target):
    module, path = TARGETS[target]
    *parents, name = path.split(".")
    assert hasattr(functools.reduce(getattr, parents, importlib.import_module(module)), name), (
        target
    )


def test_torch_still_has_what_we_patch():
    """`tests/libraries` checks the rest."""
    for target in itertools.filterfalse(is_of_a_library, TARGETS):
        assert_exists(target)


@pytest.mark.slow
@pytest.mark.parametrize("start", ['RemoteDevice("w")', 'remotedev.as_cuda("w/cpu")'])
def test_the_tables_list_every_attribute_that_is_replaced(start):
    run_script(f"""
        from remotedev.cuda_mode.table import PATCHES as FOR_CUDA
        from remotedev.patches.table import PATCHES
        remotedev.spawn("w")

        def attributes():
            modules = [m for n, m in sys.modules.items() if not n.startswith(("remotedev", "__"))]
            classes = [v for m in modules for v in vars(m).values() if type(v) is type]
            return {{(id(o), k): (o, k, v) for o in modules + classes for k, v in vars(o).items()}}

        before = attributes()
        {start}
        listed = {{path.split(".")[-1] for p in PATCHES + FOR_CUDA for _, path in p.places()}}
        listed.add("step")  # Two rows wrap it in every optimizer and scheduler.
        changed = [
            (owner, name)
            for key, (owner, name, value) in attributes().items()
            if key in before and callable(before[key][2]) and before[key][2] is not value
        ]
        assert len(changed) > 30
        assert not [each for each in changed if each[1] not in listed], changed
    """)


@pytest.mark.parametrize("name", sorted(PRIVATE_NAMES))
def test_torch_still_has(name):
    assert private(name) is not None


def test_a_missing_private_name_is_named():
    with pytest.raises(ImportError, match=r"uses torch._C._gone, which torch \S+ lacks"):
        private("torch._C._gone")


def test_private_names_stay_in_their_files():
    for file in SOURCES.keys() - MAY_USE_PRIVATE_NAMES:
        nodes = ast.walk(ast.parse(SOURCES[file]))
        kinds = ast.Attribute, ast.Import, ast.ImportFrom
        code = "\n".join(ast.unparse(node) for node in nodes if isinstance(node, kinds))
        assert not re.findall(r"\b(?:torch|aten)[\w.]*(?:\.| import )_[a-zA-Z]\w*", code), file
        assert not re.search(r"\bprivate\(", SOURCES[file]), file


@pytest.mark.parametrize("name", ["Tensor.__dlpack__", "to_dlpack", "utils.dlpack.to_dlpack"])
def test_dlpack_export_is_refused(dev, name):
    export = attrgetter(name)(torch)
    with pytest.raises(BufferError, match=r"Export tensor.cpu\(\)"):
        export(torch.ones(2, device=dev))
    assert torch.from_dlpack(export(torch.ones(2))).tolist() == [1, 1]


def test_sending_a_tensor_to_another_process_names_the_limit(dev):
    with pytest.raises(RemoteError, match="each worker serves one process"):
        multiprocessing.reduction.ForkingPickler.dumps(torch.ones(2, device=dev))


@pytest.mark.slow
def test_hooks_import_no_library_and_stand_aside_where_their_target_has_gone(tmp_path):
    (tmp_path / "safetensors.py").write_text("VERSION = 99")
    script = """
        remotedev.spawn("w")
        RemoteDevice("w")
        assert not {"transformers", "peft", "safetensors", "torch._dynamo"} & {*sys.modules}
        import safetensors
        assert not hasattr(safetensors, "safe_open") and safetensors.VERSION == 99
    """
    run_script(script, cwd=tmp_path)
