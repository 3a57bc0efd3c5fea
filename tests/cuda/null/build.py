"""Builds the library that takes the place of CUDA's. It needs Linux, g++ and CUDA's headers."""

import contextlib
import functools
import hashlib
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
LIBRARY = "libcuda.so.1"
REPLACED = re.compile(
    r"__cuda|cuda|cublas|cudnn|cusolver|cusparse(?!Lt)|cufft|nvrtc|nccl|cu(?!File|pti|rand)[A-Z]"
)
HOUSEKEEPING = re.compile(
    r"^(__cuda|cuda|nvrtc|nccl|cu[A-Z])|Create|Destroy|Set|Get|Restore|[bB]ufferSize|Algo|Plan"
)
# Which argument of a cuDNN size query receives the answer, where it is not the seventh.
SIZE_IS_ARGUMENT = {
    "cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize": 9,
    "cudnnGetBatchNormalizationBackwardExWorkspaceSize": 11,
    "cudnnGetBatchNormalizationTrainingExReserveSpaceSize": 6,
    "cudnnGetCTCLossWorkspaceSize": 9,
}


def environment():
    """The variables that put a process on the null GPUs."""
    folder = built()
    return {
        "LD_PRELOAD": ":".join(map(str, [folder / LIBRARY, *folder.glob("libnvrtc.so.*")])),
        "PYTHONPATH": str(ROOT),
        "TRITON_LIBCUDA_PATH": str(folder),
        # What an autotuner picks here is chance, and must not be remembered for a real GPU.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCH_CUDNN_V8_API_DISABLED": "1",
        "USE_PYTORCH_KERNEL_CACHE": "0",
    }


@functools.cache
def built():
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    libraries = sorted((packages / "torch/lib").glob("lib*.so"))
    if not any("cuda" in library.name for library in libraries):
        raise SystemExit("null GPUs need a CUDA build of torch. Use `make test-cuda`.")
    sources = [*sorted(HERE.glob("*.*")), packages / "torch/version.py"]
    key = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    folder = ROOT / "build" / f"null-{key}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        compile_into(draft, packages, libraries)
        with contextlib.suppress(OSError):  # Another process got there first.
            draft.rename(folder)
    return folder


def compile_into(folder, packages, libraries):
    """What torch calls and the C++ does not define gets a generated stub."""
    includes = [f"-I{path}" for path in packages.glob("nvidia/*/include")]
    written, stubs = folder / "null.o", folder / "stubs.c"
    run(
        "g++", "-std=c++17", "-O1", "-fPIC", "-w", *includes, "-c", HERE / "null.cpp", "-o", written
    )
    wanted = set().union(*(symbols("-D", "--undefined-only", each) for each in libraries))
    missing = set(filter(REPLACED.match, wanted)) - symbols("--defined-only", written)
    heading = "#include <stdlib.h>\nint nullcuda_library_call(const char*);\n"
    stubs.write_text(heading + "".join(map(stub, sorted(missing))))
    run("gcc", "-fPIC", "-c", stubs, "-o", folder / "stubs.o")
    run("g++", "-shared", f"-Wl,-soname,{LIBRARY}", *folder.glob("*.o"), "-o", folder / LIBRARY)
    for real in packages.glob("nvidia/*/lib/libnvrtc.so.*"):
        alias_in(folder, real.name)


def alias_in(folder, name):
    """Torch opens NVRTC by name, and the real one takes seconds over kernels that never run.

    This library of that name is empty, so each lookup goes on to the one that it depends on.
    """
    (versions := folder / "versions.map").write_text(f"{name} {{}};")
    options = f"-Wl,-soname,{name},--version-script,{versions},--no-as-needed"
    run("gcc", "-shared", options, folder / LIBRARY, "-o", folder / name)


def stub(name):
    if "Create" in name and re.match("cublas|cudnn|cusolver|cusparse|nvrtc", name):
        handle = "calloc(1, 128)" if name.startswith("cudnn") else "(void*)16"
        return f"int {name}(void** out) {{ *out = {handle}; return 0; }}\n"
    if name.startswith("cudnnDestroy"):
        return f"int {name}(void* it) {{ free(it); return 0; }}\n"
    if name.startswith("cudnn") and name.endswith("Size"):
        ignored = "".join(f"long a{i}, " for i in range(SIZE_IS_ARGUMENT.get(name, 7) - 1))
        return f"int {name}({ignored}size_t* size) {{ *size = 256; return 0; }}\n"
    if HOUSEKEEPING.search(name):
        return f"int {name}() {{ return 0; }}\n"
    return f'int {name}() {{ return nullcuda_library_call("{name}"); }}\n'


def symbols(*arguments):
    lines = run("nm", *arguments).splitlines()
    return {line.split()[-1].partition("@")[0] for line in lines if line}


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
