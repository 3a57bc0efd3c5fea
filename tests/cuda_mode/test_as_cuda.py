"""`remotedev run` and `as_cuda`, each in a fresh process."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import traceback

import pytest
import torch

from remotedev.cuda_mode import tracebacks
from remotedev.protocol import toolchain

from ..support import require, run_command, run_script, running

RUN = [sys.executable, "-m", "remotedev", "run"]


def script_at(folder, code, name="script.py"):
    (folder / name).write_text(textwrap.dedent(code))
    return folder / name


def run_as_cuda(folder, code, specs="local/cpu", *flags, **options):
    script = script_at(folder, "import os, sys, pytest, torch\n" + textwrap.dedent(code))
    return run_command([*RUN, "--threads", "1", specs, *flags, script], **options)


def outcome(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    return done.returncode, done.stdout, done.stderr


FACTS = """
    import sys
    print(sys.argv, sys.path, __name__, __file__, __package__, sys.modules[__name__].__file__)
    def fail():
        raise KeyError("mine")
    sys.exit(7) if "--exit" in sys.argv else fail()
"""


@pytest.mark.parametrize(
    "words",
    [
        ["facts.py", "--threads", "$HOME; x", "-m"],
        pytest.param(["-m", "facts", "--exit"], marks=pytest.mark.slow),
        pytest.param(["-u", "-c", "import facts", "--env"], marks=pytest.mark.slow),
        pytest.param(["missing.py"], marks=pytest.mark.slow),
    ],
    ids=lambda words: words[0],
)
@pytest.mark.slow
def test_it_behaves_as_python(tmp_path, words):
    script_at(tmp_path, FACTS, "facts.py")
    ours = outcome([*RUN, "local/cpu", "--threads", "1", *words], cwd=tmp_path)
    assert ours == outcome([sys.executable, *words], cwd=tmp_path)


@pytest.mark.slow
def test_a_traceback_ends_at_the_scripts_own_line():
    code = "import torch\ntorch.ones(2).cuda() + torch.ones(3).cuda()"
    status, _, errors = outcome([*RUN, "local/cpu", "-c", code])
    assert (status, errors.count("File ")) == (1, 1)
    assert "line 2" in errors


@pytest.mark.slow
def test_the_repl_the_debugger_and_ctrl_c(tmp_path):
    typed = "import torch; x = torch.ones(1).cuda()\nimport pdb; pdb.run('1')\np x + 1\nc\n"
    shown = run_command([*RUN, "local/cpu", "-i"], input=typed).stdout
    assert "tensor([2.], device='cuda:0')" in shown
    code = "import torch\nprint(flush=True)\nwhile True: torch.ones(1).cuda().item()"
    with running([*RUN, "local/cpu", "-c", code]) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == -signal.SIGINT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "environment", "message"),
    [
        (["local"], {"CUDA_VISIBLE_DEVICES": ""}, "add /cpu to its spec"),
        (["a/cpu,a/cpu"], {}, "a/cpu,b/cpu"),
        (["local/cuda:99"], {}, "has no device cuda:99"),
        (["local/cpu", "-I"], {}, "Leave it out"),
        (["--env", "X", "local/cpu"], {}, "NAME=VALUE"),
        (["local/cpu"], {"REMOTEDEV_NATIVE": "0"}, "needs the compiled core"),
    ],
)
def test_a_bad_start_says_why_and_runs_nothing(words, environment, message):
    require(words != ["local"] or not torch.cuda.is_available(), "a machine with no GPU")
    status, output, errors = outcome([*RUN, *words, "-c", "print(1)"], env=os.environ | environment)
    assert (status, output) == (1, "")
    assert message in errors
    assert "Traceback" not in errors


@pytest.mark.slow
def test_a_script_for_two_gpus(tmp_path):
    code = """
        import copy, io, pickle, remotedev
        from torch import nn
        assert torch.cuda.device_count() == 2 and not torch.cuda.is_initialized()
        torch.cuda.set_device(0)
        assert torch.cuda.is_initialized()
        assert not torch.backends.mps.is_available()
        torch.manual_seed(0)
        local, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(6, 4)
        model = nn.DataParallel(copy.deepcopy(local)).cuda()
        for each in local, model:
            each(x).square().sum().backward()
        for ours, theirs in zip(model.parameters(), local.parameters()):
            torch.testing.assert_close(ours.grad.cpu(), theirs.grad)

        with torch.cuda.device(1):
            legacy = torch.cuda.LongTensor([1, 2])
        assert repr(legacy) == "tensor([1, 2], device='cuda:1')"
        assert isinstance(legacy, torch.cuda.LongTensor)
        torch.save(legacy, "saved.pt")
        assert torch.load("saved.pt").device == legacy.device
        assert torch.cuda.FloatStorage(3).is_cuda

        with torch.autocast("cuda"):
            assert model.module(x.cuda()).dtype == torch.float16
            assert x.cuda().half().softmax(0).dtype == torch.float32
        generator = torch.Generator("cuda").manual_seed(3)
        twin = pickle.loads(pickle.dumps(generator))
        torch.cuda.default_generators[0].manual_seed(3)
        draws = [torch.rand(3, device="cuda", generator=g) for g in (generator, twin, None)]
        assert draws[0].tolist() == draws[1].tolist() == draws[2].tolist()

        dev = remotedev.RemoteDevice("b/cpu")
        assert dev == legacy.device and dev.type == "cuda"
        assert dev.run(lambda t: t * 2, legacy).device == legacy.device
        torch.testing.assert_close(remotedev.RemoteModule(local, dev)(x).cpu(), local(x))
        torch.backends.cudnn.benchmark = True
        assert dev.run(lambda: torch.backends.cudnn.benchmark)
        assert dev.run(lambda: (os.environ["X"], torch.cuda.is_initialized())) == ("a=b", False)
        assert torch.version.cuda == dev.run(lambda: torch.version.cuda)
        with pytest.raises(remotedev.RemoteError, match="one device type"):
            remotedev.RemoteDevice("remote:0")
        with pytest.raises(remotedev.RemoteError, match="already means a/cpu, b/cpu"):
            remotedev.as_cuda("b/cpu")
        with pytest.raises(remotedev.RemoteError, match="no device cuda:2"):
            torch.ones(1, device="cuda:2")
        with torch.profiler.profile() as profile:
            (x.cuda() + 1).cpu()
        assert "aten::add" in profile.key_averages().table()
    """
    run_as_cuda(tmp_path, code, "a/cpu,b/cpu", "--env", "X=a=b", cwd=tmp_path)
    places = []
    saved = torch.load(tmp_path / "saved.pt", lambda data, place: places.append(place) or data)
    assert (saved.tolist(), places) == ([1, 2], ["cuda:1"])


@pytest.mark.slow
def test_every_function_of_torch_cuda_answers_or_names_itself(tmp_path):
    code = """
        import inspect, remotedev
        torch.ones(1).cuda()
        for name in torch.cuda.__all__:
            function = getattr(torch.cuda, name)
            if inspect.isfunction(function):
                try:
                    inspect.signature(function).bind()
                except TypeError:
                    continue
                try:
                    function()
                except (remotedev.RemoteError, NotImplementedError) as error:
                    assert name in str(error), error
    """
    run_as_cuda(tmp_path, code)


@pytest.mark.slow
def test_what_would_look_for_a_gpu_on_this_machine(tmp_path):
    code = """
        import copy
        from torch.nn.attention import SDPBackend, sdpa_kernel
        attend, close = torch.nn.functional.scaled_dot_product_attention, torch.testing.assert_close
        x = torch.randn(1, 2, 8, 8)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            ours = attend(*[x.cuda()] * 3, (x > 0).cuda())
        close(ours.cpu(), attend(x, x, x, x > 0))
        from torch.nn.attention.bias import causal_lower_right
        parts, bias = (x[:, :, :4], x, x), causal_lower_right(4, 8)
        close(attend(*(part.cuda() for part in parts), bias).cpu(), attend(*parts, bias))

        def function(x):
            return (x * 0.5).tanh() + 1
        compiled = torch.compile(function)
        for device in "cpu", "cuda":
            close(compiled(x.to(device)).cpu(), function(x))

        eager = torch.nn.Linear(8, 2).cuda()
        graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (x.cuda(),))
        for model in eager, graphed:
            model(x.cuda() * 2).square().sum().backward()
        close(graphed.weight.grad, eager.weight.grad)
    """
    run_as_cuda(tmp_path, code)


@pytest.mark.slow
def test_children_see_the_devices_and_connect_only_to_use_one(tmp_path):
    code = """
        import psutil, subprocess
        os.environ["CUDA_VISIBLE_DEVICES"] = "2,0"

        def workers():
            return len(psutil.Process().children())

        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 1
            def __getitem__(self, _):
                torch.cuda.manual_seed(1)
                return torch.cuda.device_count(), workers()

        def rank(index):
            import remotedev
            torch.cuda.set_device(index)
            torch.cuda.manual_seed(5)
            assert torch.cuda.device_count() == 2 and not workers()
            assert torch.rand(2).cuda().device.index == index and workers() == 1
            assert torch.cuda.initial_seed() == 5
            assert remotedev.RemoteDevice(f"cuda:{index}").worker == "ca"[index]

        if __name__ == "__main__":
            torch.ones(1).cuda()
            for start in "fork", "spawn":
                loader = torch.utils.data.DataLoader(
                    Rows(), None, num_workers=1, multiprocessing_context=start
                )
                assert list(loader) == [[2, 0]]
            torch.multiprocessing.spawn(rank, nprocs=2)
            for child in (
                "import sys; assert 'torch' not in sys.modules",
                "import remotedev.doctor, torch; assert torch.ones(1).cuda().item() == 1",
            ):
                subprocess.run([sys.executable, "-c", child], check=True)
    """
    run_as_cuda(tmp_path, code, "a/cpu,b/cpu,c/cpu")


@pytest.mark.slow
def test_over_ssh(tmp_path, sshd):
    code = """
        import remotedev
        assert (torch.ones(2).cuda() * 3).tolist() == [3, 3]
        assert remotedev.RemoteDevice("cuda:0").run(os.getenv, "LIST") == "0,1"
    """
    spec = "ssh://testbox/cpu?env.LIST=0,1"
    run_as_cuda(tmp_path, code, spec, "--python", sys.executable, env=sshd.environment)


@pytest.mark.slow
def test_a_process_has_one_device_type():
    run_script("""
        import pytest
        remotedev.spawn("w")
        RemoteDevice("w")
        with pytest.raises(remotedev.RemoteError, match="one device type"):
            remotedev.as_cuda("w/cpu")
    """)


NATIVE_LIBRARY = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>
double first(const at::Tensor& x) { return *x.const_data_ptr<float>(); }
TORCH_LIBRARY(rawlib, m) { m.def("for_cuda(Tensor x) -> float"); m.def("for_all", first); }
TORCH_LIBRARY_IMPL(rawlib, CUDA, m) { m.impl("for_cuda", first); }
struct Method { const char* name; void* (*call)(void*, void*); int flags; const char* doc; };
void* crash(void*, void*) { abort(); }
Method methods[] = {{"read", crash, 1, nullptr}, {}};
extern "C" void* PyModule_Create2(void*, int);
extern "C" void* PyInit_rawlib() {
  static const void* definition[13] = {(void*)1, 0, 0, 0, 0, "rawlib", 0, (void*)-1, methods};
  return PyModule_Create2(definition, 3);
}
"""


@pytest.mark.slow
def test_no_local_kernel_gets_a_handle(tmp_path):
    require(sys.platform == "linux" and shutil.which("c++"), "Linux and a compiler")
    source = script_at(tmp_path, NATIVE_LIBRARY, "rawlib.cpp")
    (tmp_path / "here").mkdir()
    output = ["-o", tmp_path / "here/rawlib.so"]
    run_command(["c++", *toolchain.compile_flags(), source, *output, *toolchain.link_flags()])
    code = """
        import remotedev
        x = torch.ones(2).cuda()
        sys.path.append("here")
        import rawlib
        assert torch.ops.rawlib.for_all(torch.ones(1)) == 1
        library = torch.library.Library("pylib", "DEF")
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", lambda x: os.abort(), "CUDA")
        for name, call in [
            ("rawlib", torch.ops.rawlib.for_cuda),
            ("rawlib", torch.ops.rawlib.for_all),
            ("pylib", torch.ops.pylib.op),
            ("CuPy", lambda x: x.__cuda_array_interface__),
            ("DLPack", torch.to_dlpack),
        ]:
            with pytest.raises(Exception, match=rf"{name}.*dev\\.run"):
                call(x)
                torch.cuda.synchronize()
        with pytest.raises(ModuleNotFoundError, match="'rawlib' on the worker"):
            rawlib.read(x)
        aten = torch.library.Library("aten", "IMPL")
        aten.impl("neg", lambda x: os.abort(), "CUDA")
        assert (-x).tolist() == [-1, -1]
    """
    run_as_cuda(tmp_path, code, cwd=tmp_path)


def test_only_our_own_frames_are_hidden(dev):
    with pytest.raises(RuntimeError) as caught:
        torch.nn.Linear(2, 2).to(dev)(torch.ones(3, device=dev))
    shown = []
    hook = tracebacks.hide_our_frames(lambda _, __, link: shown.extend(traceback.extract_tb(link)))
    hook(caught.type, caught.value, caught.tb)
    files = [os.path.basename(frame.filename) for frame in shown]
    assert (files[0], files[-1]) == ("test_as_cuda.py", "linear.py")
