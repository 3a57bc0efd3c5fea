"""Stands between loading code and the functions by which it reaches files and the environment."""

import builtins
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ...protocol.loaders import digest_of, is_within
from .watching import Watcher

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_PATH_NAMES = "path", "file", "filename", "name", "src", "database", "source"
_watcher: Watcher | None = None


def _with_path(use: str, watcher: Watcher, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function whose first argument is a path."""
    key = None if args else next((name for name in _PATH_NAMES if name in kwargs), None)
    path = args[0] if args else kwargs.get(key or "")
    if not isinstance(path, (str, bytes, os.PathLike)) or kwargs.get("dir_fd") is not None:
        return original(*args, **kwargs)
    path = os.fspath(path)
    found: Any = watcher.locate(os.fsdecode(path), use)
    found = os.fsencode(found) if isinstance(path, bytes) else found
    try:
        return original(**kwargs | {key: found}) if key else original(found, *args[1:], **kwargs)
    except OSError as error:
        if error.filename == found:
            error.filename = path
        raise


def _os_open(
    watcher: Watcher, original: Any, path: Any, flags: int, *args: Any, **more: Any
) -> Any:
    use = "write" if flags & _WRITING else "read"
    return _with_path(use, watcher, original, path, flags, *args, **more)


def _open(watcher: Watcher, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With an opener, the file's `name` stays the client's."""
    if len(args) < 8 and not kwargs.get("opener"):
        kwargs["opener"] = lambda path, flags: os.open(path, flags, 0o666)
    return original(*args, **kwargs)


def _with_two_paths(use: str, watcher: Watcher, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    watcher.locate(os.fsdecode(args[1] if len(args) > 1 else kwargs["dst"]), use)
    return _with_path(use, watcher, original, *args, **kwargs)


def _listdir(watcher: Watcher, original: Any, path: Any = None) -> Any:
    names = _with_path("list", watcher, original, path := "." if path is None else path)
    if not (isinstance(path, int) or watcher.caller()):
        whole = watcher.absolute(os.fsdecode(path))
        if any(is_within(whole, folder) for folder in watcher.layout.copies):
            watcher.note("folder", whole, digest_of(map(os.fsdecode, names)))
    return names


class _Entry:
    def __init__(self, entry: os.DirEntry[Any], folder: Any) -> None:
        self._entry, self.path = entry, os.path.join(folder, entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def _scandir(watcher: Watcher, original: Any, path: Any = None) -> Any:
    if isinstance(path := "." if path is None else path, int) or watcher.caller():
        return original(path)
    os.listdir(path)  # For its note.
    return _Entries([_Entry(each, path) for each in _with_path("list", watcher, original, path)])


def _getcwd(watcher: Watcher, original: Any) -> Any:
    if watcher.caller():
        return original()
    working = watcher.layout.working
    return os.fsencode(working) if original.__name__ == "getcwdb" else working


def _realpath(watcher: Watcher, original: Any, path: Any, **kwargs: Any) -> Any:
    if isinstance(text := os.fspath(path), str) and ".." not in text and not watcher.caller():
        path = watcher.absolute(text)
    return original(path, **kwargs)


def _variable(watcher: Watcher, original: Any, environment: Any, key: Any) -> Any:
    """The client's environment may hold secrets, so it is compared there and never sent."""
    if watcher.caller() or not isinstance(key, (str, bytes)):
        return original(environment, key)
    if key == "HOME":
        return watcher.layout.home
    value = None
    try:
        return (value := original(environment, key))
    finally:
        watcher.note("variable", os.fsdecode(key), digest_of([value and os.fsdecode(value)]))


def _holds_text(value: Any) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return any(map(_holds_text, value))
    return isinstance(value, (str, bytes, os.PathLike))


def _hash(watcher: Watcher, original: Any, value: Any) -> Any:
    """The hash that a class makes for a dictionary does not leave the process."""
    if _holds_text(value) and sys._getframe(2).f_code.co_name != "__hash__":
        if not watcher.caller():
            watcher.note("hash", "seed", original("seed"))
    return original(value)


def _refused(reason: str, watcher: Watcher, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if watcher.caller() else watcher.refuse(reason)


def _database(watcher: Watcher, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It would write to the mirror unseen, so it is opened for reading."""
    if args and args[0] in (":memory:", ""):
        return original(*args, **kwargs)
    if kwargs.get("uri"):
        watcher.refuse("it opens an SQLite database by its URI")
    connection = _with_path("read", watcher, original, *args, **kwargs)

    def trace(statement: str) -> None:
        if not statement.lstrip().upper().startswith(("SELECT", "WITH", "PRAGMA", "--")):
            watcher.note("refused", "it writes to an SQLite database")

    connection.execute("PRAGMA query_only = ON")
    connection.set_trace_callback(trace)
    return connection


def _hdf5(watcher: Watcher, original: Any, name: Any, mode: str, *args: Any, **more: Any) -> Any:
    use = "read" if mode == "r" else "write"
    return _with_path(use, watcher, original, name, mode, *args, **more)


def _import(watcher: Watcher, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Loading code may import a reader just before it uses it."""
    count = len(sys.modules)
    module = original(*args, **kwargs)
    if len(sys.modules) != count and not watcher.caller():
        _install()
    return module


_TABLE: dict[str, Callable[..., Any]] = {
    "builtins:open": _open,
    "builtins:hash": _hash,
    "builtins:__import__": _import,
    "os:open": _os_open,
    "os:stat os:access": partial(_with_path, "read"),
    "os:lstat os:readlink": partial(_with_path, "lstat"),
    "os:mkdir": partial(_with_path, "mkdir"),
    "os:remove os:unlink os:rmdir os:truncate os:utime os:chmod": partial(_with_path, "write"),
    "os:rename os:replace os:link os:symlink": partial(_with_two_paths, "write"),
    "os:listdir": _listdir,
    "os:scandir": _scandir,
    "os:getcwd os:getcwdb": _getcwd,
    "posixpath:realpath": _realpath,
    "os:_Environ.__getitem__": _variable,
    "os:chdir": partial(_refused, "it changes the working folder"),
    "os:system subprocess:Popen._execute_child": partial(_refused, "it starts a program"),
    "genericpath:getmtime genericpath:getctime": partial(_refused, "it reads a file's time"),
    # Compiled code that opens files itself.
    "sqlite3:connect": _database,
    "h5py._hl.files:make_fid": _hdf5,
    """cv2:imread cv2:imreadmulti cv2:VideoCapture torchvision.io.image:read_file lmdb:open
    pyarrow:memory_map pyarrow:input_stream safetensors:safe_open soundfile:read soundfile:info
    torch:from_file av:open""": partial(_with_path, "read"),
    """cv2:imwrite torchvision.io.image:write_file torch.serialization:save soundfile:write
    safetensors.torch:save_file safetensors.numpy:save_file""": partial(_with_path, "write"),
}
_wrappers: dict[int, Any] = {}  # By the id of the original, which each keeps alive.
_places: list[tuple[Any, str, Any, Any]] = []  # An owner, a name, an original and its stand-in.
_searched: set[str] = set()


def _wrapped(original: Any, handler: Callable[..., Any]) -> Any:
    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _watcher is None:  # A module that was imported meanwhile may have kept it.
            return original(*args, **kwargs)
        return handler(_watcher, original, *args, **kwargs)

    for supported in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks:
        if original in supported:
            supported.add(wrapper)
    return wrapper


def _search() -> None:
    """Find the functions, also under the names that `from os import stat` gave them."""
    new = {name: module for name, module in list(sys.modules.items()) if name not in _searched}
    _searched.update(new)
    for targets, handler in _TABLE.items():
        for module, path in (target.split(":") for target in targets.split()):
            *parents, name = path.split(".")
            owner = functools.reduce(getattr, parents, new[module]) if module in new else None
            if original := getattr(owner, name, None):
                wrapper = _wrappers.setdefault(id(original), _wrapped(original, handler))
                if parents:
                    _places.append((owner, name, original, wrapper))
    for name, each in new.items():
        # Python's importer uses the first two, and torch's compiler lists the builtins.
        if name not in ("posix", "_io") and not name.startswith((__package__, "torch._dynamo")):
            members = vars(each) if issubclass(type(each), type(builtins)) else {}
            for key, value in list(members.items()):
                if id(value) in _wrappers:
                    _places.append((each, key, value, _wrappers[id(value)]))
                elif name in ("pathlib", "glob") and isinstance(value, type):
                    _search_class(value)


def _search_class(kind: type) -> None:
    """Some versions of Python keep these functions in a class."""
    for name, member in vars(kind).items():
        if wrapper := _wrappers.get(id(getattr(member, "__func__", member))):
            _places.append((kind, name, member, staticmethod(wrapper)))


def _install() -> None:
    if not _searched.issuperset(list(sys.modules)):
        _search()
    for owner, name, _, wrapper in _places:
        setattr(owner, name, wrapper)


def watched(value: Any) -> Any:
    """For a function that a pickle names."""
    return _wrappers.get(id(value), value)


def original_of(value: Any) -> Any:
    inner = getattr(value, "__wrapped__", None)
    return inner if _wrappers.get(id(inner)) is value else value


@contextlib.contextmanager
def interposed(watcher: Watcher) -> Iterator[None]:
    """A process that is forked meanwhile stays watched."""
    global _watcher
    try:
        _install()
        _watcher = watcher
        yield
    finally:
        _watcher = None
        for owner, name, original, _ in _places:
            setattr(owner, name, original)


def notice_imports() -> None:
    """Unpickling imports modules by a way of its own."""
    if _watcher and len(sys.modules) > len(_searched):
        _install()
