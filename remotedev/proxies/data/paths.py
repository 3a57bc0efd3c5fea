"""Tells which strings in a data set are local paths."""

import contextlib
import os
from functools import cache

from ...protocol.loaders import is_within

_LONGEST = 4096


class Paths:
    def __init__(self, copies: dict[str, str]) -> None:
        self.named: set[str] = set()  # The folders that the strings lead into.
        self.outside: str | None = None  # A local path that has no copy there.
        self.table: str | None = None  # One such that holds a Hugging Face data set.
        self.links: dict[str, str] = {}
        self._copies = copies
        self._working = os.getcwd()
        self._first_parts = {".", ".."}
        with contextlib.suppress(OSError):
            self._first_parts.update(os.listdir())
        self._real = cache(os.path.realpath)

    def examine(self, text: str, *, is_path: bool = False) -> None:
        if not 1 < len(text) < _LONGEST and not is_path:
            return
        path = os.path.expanduser(text) if text.startswith("~/") else text
        is_absolute = path.startswith(os.sep)
        if not (is_absolute or path.partition(os.sep)[0] in self._first_parts) or "\0" in path:
            return
        if not is_absolute or "/.." in path:
            path = os.path.normpath(os.path.join(self._working, path))
        if not (self._note(path) or self._follow(path)) and self._is_data(text, path, is_path):
            self.outside = self.outside or text
            if path.endswith(".arrow"):
                self.table = path

    def _note(self, path: str) -> bool:
        for folder in self._copies:
            if is_within(path, folder):
                self.named.add(folder)
                return True
        return False

    def _follow(self, path: str) -> bool:
        """Whether it leads into a folder through a link, which the view then needs too."""
        if any(is_within(path, link) for link in self.links):
            return True
        parts = path.split(os.sep)
        for count in range(2, len(parts) + 1):
            start = os.sep.join(parts[:count])
            if not os.path.exists(start):
                break
            if self._note(real := self._real(start)):
                self.links[start] = real
                return True
        return False

    def _is_data(self, text: str, whole: str, is_path: bool) -> bool:
        """Code and bare words are not. Every pickle has those, such as "data" and "utils"."""
        if any(is_within(whole, there) for there in self._copies.values()):
            return False
        if not (
            is_path or os.sep in text.strip(os.sep + ".") or text.startswith(("/", "./", "../"))
        ):
            return os.path.isfile(whole) and "." in text and not text.endswith(".py")
        is_code = whole.endswith((".py", ".pyc")) or os.path.exists(
            os.path.join(whole, "__init__.py")
        )
        return bool(text.strip(os.sep)) and os.path.exists(whole) and not is_code
