"""Naming the line and the library that move a value between another Python and this one."""

import linecache
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_numgold.compare.findings import Line
from pytest_numgold.divergence.samples import Samples, first_moved_lines
from pytest_numgold.edits.verdict import Judgement
from pytest_numgold.report import words
from pytest_numgold.rerun.variants import UNJUDGED, Suspect
from pytest_numgold.rerun.versions import BASE, Assertion, Versions
from pytest_numgold.results import Place, Verdict
from pytest_numgold.store.layout import path_from
from pytest_numgold.versions.project import own_code


class LineSearch:
    """It has the methods of `EditSearch`."""

    def __init__(self, versions: Versions, values: Sequence[Assertion]) -> None:
        self.versions, self.values = versions, values
        self._judgements = dict.fromkeys(values, UNJUDGED)
        self._places: dict[Assertion, Place] = {}

    def run(self) -> None:
        versions, tests = self.versions, sorted({value.test for value in self.values})
        versions.reruns.invocation.say(f"judging {words.count(len(self.values), 'value')}")
        has_torch = any(versions.tests[test].has_torch for test in tests)
        found = versions.judge(BASE, None, [(x, x) for x in self.values], has_torch=has_torch)
        self._judgements = dict(zip(self.values, found, strict=True))
        olds, news = versions.run([(BASE, "lines"), (None, "lines")], tests)
        for test in (x for x in tests if olds[x].observed and news[x].observed):
            old, new = olds[test].observed, news[test].observed
            first, beyond = first_moved_lines(old, new)
            for value in (x for x in self.values if x.test == test):
                is_rounding = self._judgements[value].verdict is Verdict.ROUNDING
                if line := first if is_rounding else beyond or first:
                    self._places[value] = self._place(line, old, new)

    def judgements(self) -> dict[Assertion, Judgement]:
        return self._judgements

    def suspects(self) -> Iterator[Suspect]:
        for value, place in self._places.items():
            yield Suspect((place,), {value: self._judgements[value]})

    def notes(self, base: str) -> Iterator[str]:
        if len(self._places) < len(self.values):
            yield "Some values moved in a library alone, or in a line that binds no array or float."

    def _place(self, line: Line, old: Samples, new: Samples) -> Place:
        root = self.versions.reruns.context.root
        own = own_code(root)
        return Place(
            file=path_from(own.top if own else root, Path(line.file).resolve()),
            lines=(line.number, line.number),
            definition=new.functions[line],
            diff=(f"  {linecache.getline(line.file, line.number).strip()}",),
            library=self._library(line, old, new),
        )

    def _library(self, line: Line, old: Samples, new: Samples) -> str:
        """One whose constant differs, or else the upgraded one that builds on the others."""
        python, uses = self.versions.python, new.uses[line]
        assert python is not None
        with_constants = {name for name, number in uses - old.uses[line] if number is not None}

        def suspicion(module: str) -> tuple[bool, bool, int, str]:
            _, there, here = python.library(module)
            return module in with_constants, there != here, python.depth_of(module), module

        name, there, here = python.library(max((x for x, _ in uses), key=suspicion, default="math"))
        return f"{name} {there} -> {here}" if there != here else f"{name} {here} in both"
