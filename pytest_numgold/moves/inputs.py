"""A review calls each edit that it has nothing against on other inputs, in both versions."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from pytest_numgold.capture.samples import Samples
from pytest_numgold.edits.diff import changed_lines
from pytest_numgold.edits.source import Edit
from pytest_numgold.edits.statements import constants_of
from pytest_numgold.inputs.calls import Function
from pytest_numgold.inputs.search import Finding, Pair, Search, Subject
from pytest_numgold.inputs.snippet import split_path
from pytest_numgold.inputs.variations import Hints
from pytest_numgold.moved import Obstacle, OtherInput, Review, Untried, Verdict
from pytest_numgold.moves.blame import Findings
from pytest_numgold.moves.definitions import Evidence
from pytest_numgold.report import words
from pytest_numgold.rerun.errands import Errands
from pytest_numgold.rerun.runs import Runs
from pytest_numgold.rerun.versions import WORKING_TREE, Commit, Mix

# All functions share this much work, which takes about three seconds. See `Outcome.work`.
_WORK = 1_300_000
_MOST_WORK_FOR_ONE = 1_000_000
_MOST_SAMPLES = 12


def try_other_inputs(
    runs: Runs, base: Commit, evidence: Evidence, findings: Findings, review: Review
) -> None:
    """Add to a review the simplest call of each function that differs, and what wasn't tried."""
    guilty = {
        edit.whole or edit
        for blame in findings.blames
        for edit in blame.edits
        if any(found.verdict is not Verdict.ROUNDING for found in blame.judgements.values())
    }
    functions = (x for x in base.diff.edits if x.is_function and x.old and x.new)
    edits = [edit for edit in functions if edit not in guilty and evidence.is_called(edit)]
    if edits:
        evidence.gather_for(edits)
        _Trials(runs, base, evidence, review, guilty).run(edits)


class _Trials:
    """This tries several functions in one pair of children."""

    def __init__(
        self, runs: Runs, base: Commit, evidence: Evidence, review: Review, guilty: Collection[Edit]
    ) -> None:
        self._runs = runs
        self._base = base
        self._evidence = evidence
        self._review = review
        self._guilty = guilty
        self._edits = base.diff.edits
        self._rewired = {name for edit in self._edits for name in _rewired(edit)}
        self._definitions = [evidence.definitions(is_old=x) for x in (True, False)]
        self._found: dict[Edit, OtherInput] = {}
        self._tests: set[int] = set()

    def run(self, edits: Sequence[Edit]) -> None:
        subjects = {edit: subject for edit in edits if (subject := self._subject(edit))}
        if not subjects:
            return
        self._runs.say(f"calling {words.count(len(subjects), 'function')} on other inputs")
        work = min(_WORK // len(subjects), _MOST_WORK_FOR_ONE)
        tests = sorted(self._tests)
        with Errands(self._runs, [self._base, WORKING_TREE], tests) as errands:
            found = {x: self._search(x, y, errands, work) for x, y in subjects.items()}
            for edit, finding in found.items():
                if finding and not self._others_in(finding, edit):
                    self._add(edit, finding)
        for edit, finding in found.items():
            if finding and (others := self._others_in(finding, edit)):
                self._tell_apart(edit, subjects[edit], finding, others, work)

    def _search(self, edit: Edit, subject: Subject, errands: Errands, work: int) -> Finding | None:
        search = Search(subject, errands.run, work)
        finding = search.run()
        review = self._review
        review.other_calls += search.calls
        if search.stopped:
            review.stopped_calls[_name_of(edit)] = search.stopped
        if search.obstacle:
            review.untried.append(Untried(edit.file, str(edit.definition), search.obstacle))
        for other in review.other_edits:
            if (other.file, other.lines) == (edit.file, changed_lines(edit)):
                other.other_calls = search.calls
                other.is_reached = search.has_reached
        return finding

    def _others_in(self, finding: Finding, edit: Edit) -> list[Edit]:
        """Return the other edits of existing code that ran in a call."""
        called = {self._edits[number]: lines for number, lines in finding.lines.items()}
        others = (x for x in called if x is not edit and x.old and x.new)
        return [other for other in others if self._evidence.has_run(other, called[other])]

    def _tell_apart(
        self, edit: Edit, subject: Subject, finding: Finding, others: list[Edit], work: int
    ) -> None:
        """Try an edit alone, since the difference may be that of a function which it calls."""
        alone = Mix(self._base, frozenset([edit]))
        # A mix has other line numbers.
        subject = subject._replace(new=subject.new._replace(edited={}), unreached=())
        with Errands(self._runs, [self._base, alone], sorted(self._tests)) as errands:
            search = Search(subject, errands.run, work)
            own = search.run()
        if own or search.obstacle:
            self._add(edit, own or finding)
        if (
            not search.obstacle
            and not (own and own.is_near)
            and not any(x in self._guilty for x in others)
        ):
            self._add(others[-1], finding)

    def _add(self, edit: Edit, finding: Finding) -> None:
        known = self._found.get(edit)
        if known and known.is_near >= finding.is_near:
            return
        example = finding.judgement.example
        assert example is not None
        self._found[edit] = OtherInput(
            file=edit.file,
            lines=changed_lines(edit),
            definition=str(edit.definition),
            is_near=finding.is_near,
            verdict=finding.judgement.verdict,
            varied=dict(finding.varieties),
            call=finding.snippet.call,
            test=finding.snippet.test,
            path="".join(split_path(example.path)),
            index=example.index,
            old=example.old,
            new=example.new,
            has_raised=finding.has_raised,
        )
        found = self._found.values()
        self._review.other_inputs = sorted(found, key=lambda x: (not x.is_near, x.file, x.lines))

    def _subject(self, edit: Edit) -> Subject | None:
        by_test = self._evidence.samples_of(edit)
        pairs = self._choose(edit, by_test)
        if not pairs:
            obstacles = (x.obstacle for pair in by_test.values() for x in pair if x.obstacle)
            obstacle, argument = next(obstacles, (Obstacle.NO_SAMPLE, ""))
            self._review.untried.append(
                Untried(edit.file, str(edit.definition), obstacle, argument)
            )
            return None
        ranges: dict[str, tuple[float, float]] = {}
        for name, (low, high) in (x for old, _ in by_test.values() for x in old.ranges.items()):
            known = ranges.get(name, (low, high))
            ranges[name] = min(low, known[0]), max(high, known[1])
        number, path = self._edits.index(edit), str(edit.definition)
        old, new = (
            Function(own[number].module, path, own, self._runs.packages)
            for own in self._definitions
        )
        is_called_by_test = any(
            Path(file).name == Path(self._runs.tests[test].file).name
            for test, (_, samples) in by_test.items()
            for file in samples.callers
        )
        name = path.rpartition(".")[2]
        return Subject(
            old=old,
            new=new,
            number=number,
            pairs=pairs,
            ranges=ranges,
            hints=Hints(constants_of(edit), edit.old_words | edit.new_words),
            rewired=self._rewired,
            unreached={
                x
                for own in self._evidence.statements_not_run(edit)
                for x in own.edited or own.lines
            },
            is_helper=name.startswith("_") and not name.endswith("__") and not is_called_by_test,
            seconds=max(self._runs.tests[test].seconds for test in by_test),
        )

    def _choose(self, edit: Edit, by_test: dict[int, tuple[Samples, Samples]]) -> list[Pair]:
        """Choose calls from all over the suite, and first from the tests that run the edit."""
        executing = set(self._evidence.tests_of(edit))
        ranked = []
        # By their names, so that the order of the tests doesn't matter.
        for test in sorted(by_test, key=lambda test: self._runs.tests[test].test):
            old, new = by_test[test]
            for turn, call in enumerate(sorted(old.kept.keys() & new.kept.keys())):
                rank = test not in executing, turn
                ranked.append((rank, test, Pair(old.kept[call], new.kept[call])))
        chosen: dict[Pair, int] = {}
        for rank in sorted({rank for rank, _, _ in ranked}):
            alike = {pair: test for own, test, pair in ranked if own == rank and pair not in chosen}
            chosen |= _spread(list(alike.items()), _MOST_SAMPLES - len(chosen))
        self._tests.update(chosen.values())
        return list(chosen)


def _spread(items: list[tuple[Pair, int]], most: int) -> list[tuple[Pair, int]]:
    count = min(most, len(items))
    return [items[turn * len(items) // count] for turn in range(count)]


def _rewired(edit: Edit) -> set[str]:
    """Return the attributes that only one version of an edit names."""
    old, new = (set(re.findall(r"\.(\w+)", "\n".join(x or ()))) for x in (edit.old, edit.new))
    return old ^ new


def _name_of(edit: Edit) -> str:
    return f"{edit.file}::{edit.definition}"
