"""CUDA mode is complete by a list that we did not write: the names that a CUDA build has."""

import json
import re
import sys
from pathlib import Path

import remotedev
from remotedev.protocol.toolchain import include_folder

from ..support import ROOT, require, run_command

CPU_PYTHON = ROOT / ".venv/bin/python"
LIST_NAMES = """
import importlib, json, pkgutil, torch
owners = {"torch._C": torch._C, "properties": torch.cuda._CudaDeviceProperties}
if torch.cuda.is_available():
    owners["properties"] = torch.cuda.get_device_properties(0)
for package in torch.cuda, torch.backends:
    inner = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    for name in package.__name__, *(module.name for module in inner):
        if package is torch.cuda or ".cu" in name:
            owners[name] = importlib.import_module(name)
for name in "_cudart", "_cudnn", "_cusparselt", "_nvtx":
    owners[name] = getattr(torch._C, name)
print(json.dumps({owner: dir(value) for owner, value in owners.items()}))
"""


def names_in(*python):
    return json.loads(run_command([*python, "-c", LIST_NAMES]).stdout)


def test_a_cpu_build_gets_each_name_of_the_cuda_build():
    require(CPU_PYTHON.exists(), "the CPU build that `make test` installs")
    theirs = names_in(sys.executable)
    ours = names_in(CPU_PYTHON, "-m", "remotedev", "run", "local/cpu")
    # The CUDA build is newer. So a name counts if it says CUDA, or if the CPU build knows of it.
    (package,) = CPU_PYTHON.parent.parent.glob("lib/*/site-packages/torch")
    sources = package / "_C/__init__.pyi", package / "_dynamo/trace_rules.py"
    known = set(re.findall(r"\w+", "".join(source.read_text() for source in sources)))

    def counts(owner, name):
        if owner == "torch._C":
            return name in known or re.match("_(cu(da|dnn|blas|fft|sparse)|nccl)", name, re.I)
        return not owner.startswith("torch.") and not name.startswith("_")

    shared = theirs.keys() & ours.keys()
    assert len(shared) > 25
    lacking = [(o, n) for o in shared for n in theirs[o] if n not in ours[o] and counts(o, n)]
    assert not sorted(lacking)


def test_each_hook_that_would_throw_has_an_answer():
    header = include_folder() / "ATen/detail/CUDAHooksInterface.h"
    text = re.sub(r"#ifdef USE_ROCM.*?#endif", "", header.read_text(), flags=re.DOTALL)
    throwing = re.findall(r"(\w+)\([^(){}]*\)\s*const[^{;]*\{\s*TORCH_CHECK\(\s*false", text)
    ours = Path(remotedev.__file__).with_name("native").joinpath("csrc/hooks.h").read_text()
    assert len(throwing) > 15
    # Only a binding that we replace asks for the version of AMD's library.
    assert {name for name in throwing if f" {name}(" not in ours} <= {"versionHipBLASLt"}
