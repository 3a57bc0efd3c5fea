"""The client's modules that came as source. A job keeps those that it started with."""

from collections.abc import Iterable
from types import CodeType

from ...wire.importer import SourceImporter, Sources
from .. import jobs

_in_use: Sources = {}


class ClientSources:
    def __init__(self) -> None:
        self._importer = SourceImporter()
        self._waiting: Sources = {}
        self._barred: set[str] = set()  # The names that code would import the edited ones by.

    def add(self, sources: Sources) -> None:
        self._waiting |= sources
        if not jobs.unfinished:
            self._use(self._waiting)
            self._waiting, self._barred = {}, set()
        elif any(_in_use.get(name, source)[1:] != source[1:] for name, source in sources.items()):
            self._barred |= {word for name in sources for word in (name, *name.split("."))}
        else:
            self._use({name: each for name, each in sources.items() if name not in _in_use})

    def _use(self, sources: Sources) -> None:
        self._importer.add(sources)
        _in_use.update(sources)

    def check(self, attachments: Iterable[object]) -> None:
        if self._waiting and not jobs.unfinished:
            self.add({})
        codes = [each for each in attachments if type(each) is CodeType] if self._barred else []
        for code in codes:
            codes += [each for each in code.co_consts if type(each) is CodeType]
            if names := self._barred.intersection(code.co_names):
                raise RuntimeError(
                    f"this call imports {min(names)!r}, whose source has changed since a running "
                    "job was submitted, and a worker can import only one version. Wait for the "
                    "job, or import the module at the top of your file."
                )
