"""A package laid out as mamba and flash-attn are: Python, with its compiled module beside it."""

import os
import sysconfig
import textwrap
from pathlib import Path

import pytest

from remotedev.protocol import toolchain

from ..cuda_mode.test_as_cuda import RUN, outcome, run_as_cuda
from ..support import run_command

pytestmark = pytest.mark.slow

PACKAGE = """
    import torch, scaling_cuda
    from scaling_cuda import Mode, scale_into

    class Scale(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: scale(x))

    def scale(x):
        scale_into(x.contiguous(), out := torch.empty_like(x), Mode.once)
        return out

    @torch.library.custom_op("scaling_python::scale", mutates_args=())
    def scale_op(x: torch.Tensor) -> torch.Tensor:
        return scale(x)

    scale_op.register_fake(torch.empty_like)
"""

USES = """
    import remotedev, scaling, scaling_cuda as compiled
    dev = remotedev.RemoteDevice("cuda:0")
    compiled.set_factor(3)
    x, out = torch.arange(4.0, device="cuda", requires_grad=True), torch.zeros(6, device="cuda")
    assert compiled.scale_into(x, part := out[1:], compiled.Mode.twice) is part
    assert out.tolist() == [0, 0, 6, 12, 18, 0] and compiled.calls() == 1
    for cube in compiled.cube, torch.ops.scaling.cube:
        (gradient,) = torch.autograd.grad(cube(scaling.Scale.apply(x)).sum(), x)
        assert gradient.tolist() == [0, 81, 324, 729]
    with pytest.raises(compiled.Refused, match="not contiguous"):
        compiled.scale_into(out[::2], out, compiled.Mode.once)

    compiled.set_factor(5)
    assert scaling.scale(torch.ones(1)).equal(torch.tensor([5.0]))
    assert compiled.cube(torch.ones(1)).is_cpu
    for borrowed in torch.ones(1), x:
        with pytest.raises(RuntimeError, match="kept a tensor"):
            compiled.keep(borrowed)
    compiled.keep(x.detach())
    assert dev.run(scaling.scale, x).tolist() == [0, 5, 10, 15]
    scaling.scale_op(x)
    before = dev.stats()["round_trips"]
    result = scaling.scale_op(x)
    assert (dev.stats()["round_trips"], result.tolist()) == (before, [0, 5, 10, 15])
"""


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension") / "site-packages"
    (record := folder / "scaling_kernels-1.5.dist-info").mkdir(parents=True)
    (folder / "scaling").mkdir()
    (folder / "scaling/__init__.py").write_text(textwrap.dedent(PACKAGE))
    library = "scaling_cuda" + sysconfig.get_config_var("EXT_SUFFIX")
    (record / "METADATA").write_text("Name: scaling-kernels\nVersion: 1.5\n")
    files = library, "scaling/__init__.py", f"{record.name}/METADATA", f"{record.name}/RECORD"
    (record / "RECORD").write_text("".join(f"{name},,\n" for name in files))
    source, headers = Path(__file__).with_name("scaling.cpp"), sysconfig.get_path("include")
    flags = *toolchain.compile_flags(), "-isystem", headers, source, *toolchain.link_flags()
    run_command(["c++", "-o", folder / library, *flags])
    return folder


def test_a_package_that_only_the_worker_has_or_that_both_ends_have(site, tmp_path):
    """One test, so that one process of pytest's builds the extension."""
    only_there = """
    import importlib.metadata, subprocess
    assert importlib.metadata.version("scaling-kernels") == "1.5" and compiled.WIDTH == 4
    (total := compiled.Total()).add(x[2:])
    assert total.value == 2 and isinstance(total, compiled.Total)
    cubed = torch.ops.scaling.cube(here := torch.ones(1, requires_grad=True))
    assert cubed.is_cpu and torch.autograd.grad(cubed, here)[0] == 3
    child = "import scaling_cuda, torch; assert torch.ops.scaling.cube(torch.ones(1)) == 1"
    subprocess.run([sys.executable, "-c", child], check=True)
    """
    flags = "--env", f"PYTHONPATH={site}", "--from-worker", "scaling-kernels"
    run_as_cuda(tmp_path, USES + only_there, "local/cpu", *flags)

    both = """
    from torch.utils.data import DataLoader
    assert list(DataLoader([torch.ones(1)], None, num_workers=1, collate_fn=scaling.scale)) == [5]
    with pytest.raises(remotedev.RemoteError, match="--from-worker scaling_cuda"):
        compiled.Total()
    """
    run_as_cuda(tmp_path, USES + both, env=os.environ | {"PYTHONPATH": str(site)})


def test_a_package_that_the_worker_lacks_is_named():
    status, _, errors = outcome([*RUN, "--from-worker", "flash-nothing", "local/cpu", "-c", "1"])
    assert (status, "No module named 'flash-nothing' on the worker" in errors) == (1, True)
