"""What would fail on a Mac only once the core is loaded, or torch is asked for a name."""

import re
from pathlib import Path

import lief

import remotedev

PACKAGE = Path(remotedev.__file__).parent
_IN_NO_LIBRARY = -2  # Mach-O's number for "look in the whole process".
_OF_PYTHON_OR_LIBCXX = re.compile(
    r"__?Py|___cxa_|___gxx_|___dynamic_cast|__Z(n[wa]|d[la])|__Z(NK?|T[ISVT]N?)?(St|10__cxxabi)"
)


def problems_of_core(path):
    """`-undefined dynamic_lookup` lets any symbol link, so this looks at what it let through."""
    lief.logging.disable()
    core = lief.parse(path)
    if core.header.cpu_type != lief.MachO.Header.CPU_TYPE.ARM64:
        yield f"the core is for {core.header.cpu_type}"
    bindings = list(core.bindings)
    if not any(each.has_library and "libc10" in each.library.name for each in bindings):
        yield "the core takes nothing from libc10"
    loose = {each.symbol.name for each in bindings if each.library_ordinal == _IN_NO_LIBRARY}
    for name in sorted(loose):
        if not _OF_PYTHON_OR_LIBCXX.match(name):
            yield f"no library has {name}"
    exported = {symbol.name for symbol in core.exported_symbols}
    called = re.findall(r"(?<!torch\.)library\.(\w+)", (PACKAGE / "native/compiled.py").read_text())
    for name in sorted(set(called)):
        if f"_{name}" not in exported:
            yield f"the core lacks {name}"


def problems_of_torch(folder):
    """A function of `torch._C` leaves its name in the library, as a C string."""
    files = (folder / "lib" / f"libtorch_{part}.dylib" for part in ("python", "cpu"))
    libraries = b"".join(path.read_bytes() for path in files)
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    names = set(re.findall(r'private\("torch\._C\.(?:\w+\.)*(\w+)"', source))
    names |= {f"_get_{name}" for name in re.findall(r'(?:flag|_reduction)\("(\w+)"', source)}
    if not names:
        yield "found no private name in remotedev's source"
    for name in sorted(names):
        if name.encode() + b"\0" not in libraries:
            yield f"torch._C lacks {name}"
