"""Naming the line and the library that move a value between another Python and this one."""

import linecache
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_numgold.compare.findings import Line
from pytest_numgold.divergence.steps import Samples, first_moved_lines
from pytest_numgold.edits.verdict import Judgement
from pytest_numgold.report import words
from pytest_numgold.rerun.variants import UNJUDGED, Suspect
from pytest_numgold.rerun.versions import BASE, Assertion, Versions
from pytest_numgold.results import Place, Verdict
from pytest_numgold.store.layout import path_from
from pytest_numgold.versions.interpreter import Interpreter
from pytest_numgold.versions.project import own_code


class LineSearch:
    """It has the methods of `EditSearch`."""

    def __init__(self, versions: Versions, values: Sequence[Assertion]) -> None:
        self.versions, self.values = versions, values
        self._judgements = dict.fromkeys(values, UNJUDGED)
        self._places: dict[Assertion, Place] = {}
        self._modules: set[str] = set()  # that the tests imported

    def run(self) -> None:
        versions, tests = self.versions, sorted({value.test for value in self.values})
        versions.reruns.invocation.say(f"judging {words.count(len(self.values), 'value')}")
        has_torch = any(versions.tests[test].has_torch for test in tests)
        found = versions.judge(BASE, None, [(x, x) for x in self.values], has_torch=has_torch)
        self._judgements = dict(zip(self.values, found, strict=True))
        olds, news = versions.run([(BASE, "lines"), (None, "lines")], tests)
        for test in (x for x in tests if olds[x].observed and news[x].observed):
            old, new = olds[test].observed, news[test].observed
            self._modules |= old.modules | new.modules
            first, beyond = first_moved_lines(old, new)
            for value in (x for x in self.values if x.test == test):
                is_rounding = self._judgements[value].verdict is Verdict.ROUNDING
                if line := first if is_rounding else beyond or first:
                    self._places[value] = self._place(line, new)

    def judgements(self) -> dict[Assertion, Judgement]:
        return self._judgements

    def suspects(self) -> Iterator[Suspect]:
        for value, place in self._places.items():
            yield Suspect((place,), {value: self._judgements[value]})

    def notes(self, base: str) -> Iterator[str]:
        if len(self._places) < len(self.values):
            yield "Some values moved in a library alone, or in a line that binds no array or float."
        libraries = sorted(set(map(self._python.library, self._modules)))
        if changed := [_with_versions(*x) for x in libraries if x[1] != x[2]]:
            yield f"Of the libraries that these tests load, these differ: {', '.join(changed)}."

    def _place(self, line: Line, new: Samples) -> Place:
        root = self.versions.reruns.context.root
        own = own_code(root)
        return Place(
            file=path_from(own.top if own else root, Path(line.file).resolve()),
            lines=(line.number, line.number),
            definition=new.functions[line],
            diff=(f"  {linecache.getline(line.file, line.number).strip()}",),
            library=self._libraries(new.libraries[line]),
        )

    def _libraries(self, modules: Sequence[str]) -> str:
        """Name the libraries that provide `modules`, or else Python itself, with both versions."""
        libraries = dict.fromkeys(map(self._python.library, modules or ["builtins"]))
        return ", ".join(_with_versions(*library) for library in libraries)

    @property
    def _python(self) -> Interpreter:
        assert self.versions.python is not None
        return self.versions.python


def _with_versions(name: str, there: str, here: str) -> str:
    return f"{name} {there} -> {here}" if there != here else f"{name} {here} in both"
