"""A search for other inputs, with both versions of a function in this process."""

import importlib
import sys
import textwrap
from contextlib import contextmanager

import numpy as np
import pytest

from pytest_numgold.capture.definitions import Definition, DefinitionWatcher, InTest
from pytest_numgold.capture.samples import Sampler
from pytest_numgold.edits.source import Edit, pieces_of
from pytest_numgold.edits.statements import constants_of
from pytest_numgold.inputs.calls import Function
from pytest_numgold.inputs.search import Pair, Search, Subject
from pytest_numgold.inputs.variations import Hints

HEADER = "import math\nimport numpy as np\n"


class Versions:
    """These are two versions of varied.py, whose last edited function gets other inputs."""

    def __init__(self, folder, source, old, new):
        source = HEADER + textwrap.dedent(source) + "\n"
        assert source.count(old) == 1
        self.folder, sources = folder, (source, source.replace(old, new))
        *_, self.edit = (x for x in pieces_of("", *sources) if isinstance(x, Edit))
        self.modules = [self._load(*x) for x in zip(("old", "new"), sources, strict=True)]

    def _load(self, name, source):
        (self.folder / name).mkdir()
        (self.folder / name / "varied.py").write_text(source)
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(self.folder / name)
            importlib.import_module("varied")
        return sys.modules.pop("varied")

    @contextmanager
    def version(self, side):
        sys.modules["varied"] = self.modules[side]
        try:
            yield vars(self.modules[side])
        finally:
            del sys.modules["varied"]

    def samples(self, side, test):
        edit = self.edit
        first, lines = ((edit.old_line, edit.old), (edit.line, edit.new))[side]
        edited = {0: Definition("varied", first, first + len(lines) - 1, None, edit.definition)}
        watcher = DefinitionWatcher(edited, Sampler(self.folder))
        with self.version(side) as names, watcher, InTest() as observation:
            exec(test, dict(names))
        return Function("varied", edit.definition, edited), observation.calls[0].samples

    def run(self, errands, limit):
        answers = []
        for side, own in enumerate(errands):
            with self.version(side):
                answers.append([errand() for errand in own])
        return answers

    def search(self, test, work=150_000, **facts):
        (old, olds), (new, news) = (self.samples(side, test) for side in (0, 1))
        pairs = list(map(Pair, olds.kept.values(), news.kept.values()))
        hints = Hints(constants_of(self.edit), self.edit.old_words)
        search = Search(Subject(old, new, 0, pairs, olds.ranges, hints, **facts), self.run, work)
        search.found = search.run()
        return search

    def passes(self, side, test):
        names = {}
        with self.version(side), np.errstate(all="ignore"):
            exec(test, names)
            try:
                next(x for name, x in names.items() if name.startswith("test_"))()
            except Exception as error:  # noqa: BLE001
                print(test, repr(error))
                return False
        return True


@pytest.fixture
def versions(tmp_path):
    return lambda source, old, new: Versions(tmp_path, source, old, new)
