"""The evidence on each edited definition says what became of it, and which may have moved a value.

It comes from one more run on each version, of the tests that call an edited function.
"""

import re
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from pytest_numgold.capture.definitions import (
    Calls,
    Definition,
    DefinitionWatcher,
    InTest,
    Observation,
)
from pytest_numgold.capture.samples import Sampler, Samples
from pytest_numgold.edits.source import Edit
from pytest_numgold.edits.statements import Changes, Statement, changed_statements
from pytest_numgold.moved import State
from pytest_numgold.report import words
from pytest_numgold.rerun.runs import Runs
from pytest_numgold.rerun.versions import WORKING_TREE, Commit

# This stands for the imports, in place of a test.
_IMPORTS = -1
# Python never enters a function that numba, Triton or TorchScript has compiled.
_COMPILING_DECORATOR = re.compile(r"^\s*@[\w.]*(jit|vectorize|stencil|cfunc|kernel|script)", re.M)
_PROSE = (".md", ".rst")


class Evidence:
    """This holds what the edits since a commit did in each test, on both versions."""

    def __init__(self, runs: Runs, base: Commit) -> None:
        self._runs = runs
        self._base = base
        self._diff = base.diff
        self._numbers = {edit: number for number, edit in enumerate(self._diff.edits)}
        self._old: dict[int, Observation] = {}  # by test
        self._new: dict[int, Observation] = {}
        self._changes: dict[Edit, Changes] = {}
        self._callers: dict[Edit, list[int]] = {}
        self._find_callers()

    def _find_callers(self) -> None:
        """Note the tests of the session that have called each edit."""
        by_file: dict[str, list[Edit]] = {}
        for edit in (x for x in self._diff.edits if x.new and not x.sources):
            by_file.setdefault(edit.file, []).append(edit)
        known: dict[tuple[str, int], list[Edit]] = {}
        for test, run in enumerate(self._runs.tests):
            for file, line in run.watched.functions if run.watched else ():
                if (file, line) not in known:
                    edits = by_file.get(self._from_top(file), ())
                    known[file, line] = [x for x in edits if 0 <= line - x.line < len(x.new or ())]
                for edit in known[file, line]:
                    self._callers.setdefault(edit, []).append(test)

    def _from_top(self, file: str) -> str:
        path = Path(file).resolve()
        return path.relative_to(self._diff.top).as_posix() if self._diff.top in path.parents else ""

    @cached_property
    def _modules(self) -> dict[str, str]:
        """Return the name of each edited file that the session has imported."""
        watched = (run.watched for run in self._runs.tests if run.watched)
        return {self._from_top(file): name for x in watched for name, file in x.modules}

    def may_bear_on(self, edit: Edit, test: int) -> bool:
        """Tell, with no other run, whether an edit may have moved a value of a test."""
        edit = edit.whole or edit
        if test in self._new and edit.is_function:
            return bool(self._runs_of(edit, [test, _IMPORTS]))
        return True

    def gather(self, tests: Iterable[int]) -> None:
        """Watch the edits in those of these tests that weren't watched yet."""
        missing = sorted(set(tests) - self._new.keys())
        old, new = self.definitions(is_old=True), self.definitions(is_old=False)
        if not (missing and (old or new)):
            return
        edits = words.count(len(old | new), "edit")
        self._runs.say(f"watching {edits} in {words.count(len(missing), 'test')}")
        watchers = {
            version: DefinitionWatcher(definitions, Sampler(self._runs.staging))
            for version, definitions in ((self._base, old), (WORKING_TREE, new))
        }
        found = self._runs.observe_processes(watchers, missing, InTest())
        for known, observations in zip((self._old, self._new), found, strict=True):
            for test, observation in observations.items():
                known[test] = observation or Observation()
                if observation and observation.on_import is not None:
                    known.setdefault(_IMPORTS, Observation(observation.on_import))

    def gather_for(self, edits: Collection[Edit]) -> None:
        """Watch the tests that call these edits, or any one test for what they do on import."""
        tests = {test for edit in edits for test in self._callers.get(edit, ())}
        if not self._new and any(edit.file in self._modules for edit in edits):
            watched = enumerate(run.watched for run in self._runs.tests)
            tests.add(next(test for test, own in watched if own and own.modules))
        self.gather(tests)

    def definitions(self, *, is_old: bool) -> dict[int, Definition]:
        """Return where one version has the edits, by their places in the diff."""
        definitions = {}
        for edit, number in self._numbers.items():
            lines, first = (edit.old, edit.old_line) if is_old else (edit.new, edit.line)
            if lines and edit.file in self._modules and not edit.sources:
                variable = edit.definition if edit.names and not edit.is_code else None
                last = first + len(lines) - 1
                function = edit.definition if edit.is_function and edit.old and edit.new else None
                module = self._modules[edit.file]
                definitions[number] = Definition(module, first, last, variable, function)
        return definitions

    def suspects(self, test: int) -> list[Edit] | None:
        """Return the edits whose own results moved in a test, or None if it wasn't watched."""
        if test not in self._new:
            return None
        found = [edit for edit in self._diff.edits if self._is_suspect(edit, test)]
        # A new or a removed definition comes with the edit that uses it.
        kept = [edit for edit in found if edit.old is not None and edit.new is not None]
        needed = self._diff.needs(kept)
        return [
            edit
            for edit in found
            if edit not in needed
            and not (edit.new is None and any(edit.names & x.old_words for x in kept))
        ]

    def _is_suspect(self, edit: Edit, test: int) -> bool:
        if edit.sources:
            return True
        if edit.file not in self._modules or edit.definition is None:
            return False
        if not edit.is_code and edit.names.isdisjoint(
            self._new[test].mentioned | self._old[test].mentioned
        ):
            return False
        runs = self._runs_of(edit, [test, _IMPORTS])
        if not runs:
            return False
        return _state_in(runs.values()) is not State.SAME or self._changes_of(edit).may_act_unseen

    def _runs_of(self, edit: Edit, tests: Iterable[int]) -> dict[int, tuple[Calls, Calls]]:
        """Return both versions' calls in each of the tests that executes the changed lines."""
        number = self._numbers[edit]
        found = {}
        for test in tests:
            old, new = (
                known[test].calls.get(number) if test in known else None
                for known in (self._old, self._new)
            )
            if not (old or new):
                continue
            old, new = old or Calls(), new or Calls()
            changes = self._changes_of(edit)
            if not edit.is_function or _ran(changes.new, new) or _ran(changes.old, old):
                found[test] = old, new
        return found

    def _changes_of(self, edit: Edit) -> Changes:
        if edit not in self._changes:
            self._changes[edit] = changed_statements(edit)
        return self._changes[edit]

    def state(self, edit: Edit, stopped: Container[int]) -> State | None:
        """Return what became of an edit that has no verdict.

        Return None for existing code that only the `stopped` tests reach, which the base didn't
        get through, so that it wasn't compared.
        """
        if edit.sources or not edit.file.endswith(".py"):
            return State.NOT_RUN if edit.file.endswith(_PROSE) else State.UNOBSERVED
        runs = self._runs_of(edit, self._new)
        if edit.old is None or edit.new is None or not runs:
            has_run = runs or self._may_have_run_unseen(edit)
            return State.UNOBSERVED if has_run else State.NOT_RUN
        compared = [calls for test, calls in runs.items() if test not in stopped]
        state = _state_in(compared or runs.values())
        if not compared and state is not State.SAME:
            return State.UNOBSERVED if self._is_excused(edit, runs.values()) else None
        if state is State.SAME and self._changes_of(edit).may_act_unseen:
            return State.UNOBSERVED
        return state

    def _is_excused(self, edit: Edit, runs: Collection[tuple[Calls, Calls]]) -> bool:
        """Tell whether an edit was compared before the base stopped, or only ever raises."""
        if not any(new.has_returned for _, new in runs):
            return True
        changed = self._changes_of(edit).new
        return any(_ran(changed, new.as_far_as(old)) for old, new in runs)

    def _may_have_run_unseen(self, edit: Edit) -> bool:
        number = self._numbers[edit]
        if any(number in x.calls for x in self._new.values()):
            return False
        if edit in self._callers:  # as in a script that a test runs, which is no module
            return True
        if edit.file not in self._modules:
            return False
        if not edit.is_code:
            return True
        has_compiled = any(run.watched and run.watched.has_compiled for run in self._runs.tests)
        return has_compiled or bool(_COMPILING_DECORATOR.search("\n".join(edit.new or ())))

    def tests_of(self, edit: Edit) -> list[int]:
        """Return the tests that execute the changed lines of an edit."""
        return [test for test in self._runs_of(edit, self._new) if test != _IMPORTS]

    def lines_not_run(self, edit: Edit) -> Iterator[int]:
        """Yield the first line of each changed statement that no test executes, if some do."""
        if edit.is_function and self._runs_of(edit, self._new):
            yield from (min(x.edited or x.lines) for x in self.statements_not_run(edit))

    def statements_not_run(self, edit: Edit) -> list[Statement]:
        runs = self._runs_of(edit, self._new).values()
        return [x for x in self._changes_of(edit).new if not any(_ran([x], y) for _, y in runs)]

    def has_run(self, edit: Edit, lines: set[int]) -> bool:
        """Tell whether a call that ran these lines of the working tree may depend on an edit."""
        changes = self._changes_of(edit)
        return not changes.new or _ran(changes.new, Calls(lines))

    def is_called(self, edit: Edit) -> bool:
        return edit in self._callers and edit.file in self._modules

    def samples_of(self, edit: Edit) -> dict[int, tuple[Samples, Samples]]:
        """Return the calls of a function that both versions have copied, by their tests."""
        number = self._numbers[edit]
        pairs = ((x, self._old[x].calls, self._new[x].calls) for x in self._new if x != _IMPORTS)
        return {
            test: (old[number].samples, new[number].samples)
            for test, old, new in pairs
            if number in old and number in new
        }


def _ran(statements: Sequence[Statement], calls: Calls) -> bool:
    """Tell whether any has run. Of a long one, the edited lines count, if Python reports those."""
    lines = (calls.statements.intersection(x.edited) or x.lines for x in statements)
    return not all(map(calls.lines.isdisjoint, lines))


def _state_in(runs: Collection[tuple[Calls, Calls]]) -> State:
    if any(old.differs_from(new) for old, new in runs):
        return State.INTERNAL
    if any(x.is_hidden or x.is_cut or not x.has_effect for pair in runs for x in pair):
        return State.UNOBSERVED
    return State.SAME
