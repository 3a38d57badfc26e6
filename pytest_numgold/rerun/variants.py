"""Naming the edits that move the values of some tests, and giving each a verdict."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

from pytest_numgold.edits import verdict as verdicts
from pytest_numgold.edits.diff import are_linked, changed_lines, diff_lines
from pytest_numgold.edits.search import Culprit, Mix, Outcome, Search
from pytest_numgold.edits.source import Edit
from pytest_numgold.edits.verdict import Judgement
from pytest_numgold.report import words
from pytest_numgold.rerun.protocol import Status
from pytest_numgold.rerun.versions import BASE, Assertion, Versions, ways_to_judge
from pytest_numgold.results import Place, Verdict

_MOST_PAIRS = 20
UNJUDGED = Judgement(Verdict.UNDECIDED, "the search ended before its verdict")


class Judged(NamedTuple):
    culprit: Culprit
    values: dict[Assertion, Judgement]  # those that it moves

    @property
    def verdict(self) -> Verdict:
        return verdicts.worst(self.values.values()).verdict if self.values else Verdict.ROUNDING


class Suspect(NamedTuple):
    """Places that were judged together, and the values that they move."""

    places: tuple[Place, ...]
    values: dict[Assertion, Judgement]


class EditSearch:
    """For values that the base computes otherwise than the working tree."""

    def __init__(self, versions: Versions, values: Sequence[Assertion]) -> None:
        assert versions.base is not None
        self.versions, self.values, self.diff = versions, values, versions.base[1]
        self._judged: list[Judged] = []
        self._suspects: list[Culprit] = []  # found, but not judged yet
        # Of the values whose move no mix of the edits gives in full; None until the end.
        self._whole: dict[Assertion, Judgement] | None = None
        self.has_torch = any(versions.tests[x.test].has_torch for x in values) or any(
            "torch" in edit.new_words for edit in self.diff.edits
        )

    def run(self) -> None:
        """If it runs out of time, the other methods give what is known by then."""
        unexplained = set(self._find_edits())
        named = {value for each in self._judged for value in each.values}
        rest = [value for value in self.values if value in unexplained or value not in named]
        found = self.versions.judge(BASE, None, [(x, x) for x in rest], has_torch=self.has_torch)
        self._whole = dict(zip(rest, found, strict=True))

    @property
    def judged(self) -> list[Judged]:
        unjudged = (Judged(x, dict.fromkeys(self.values, UNJUDGED)) for x in self._suspects)
        return self._judged or list(unjudged)

    def judgements(self) -> dict[Assertion, Judgement]:
        found = {value: [] if self._whole is not None else [UNJUDGED] for value in self.values}
        for judgements in (*(each.values for each in self.judged), self._whole or {}):
            for value, judgement in judgements.items():
                found[value].append(judgement)
        return {value: verdicts.worst(own) for value, own in found.items()}

    def suspects(self) -> Iterator[Suspect]:
        for culprit, values in self.judged:
            edits = {*culprit.edits, *self.diff.needs(culprit.edits)} - culprit.before
            shown = [x for x in edits if not (x.is_import and x.old is None)] or edits
            # Changed code says more than the imports and the new definitions that it uses.
            ordered = sorted(shown, key=lambda x: (x.old is None, x.is_import, x.file, x.line))
            yield Suspect(tuple(map(self._place, ordered)), values)

    def _place(self, edit: Edit) -> Place:
        return Place(
            file=edit.file,
            lines=changed_lines(edit),
            definition=edit.definition,
            diff=tuple(diff_lines(edit)),
            commit=self.diff.commit_of(edit),
            files=edit.sources,
        )

    def notes(self, base: str) -> Iterator[str]:
        if self._whole:
            yield (
                f"No mix of the edits since {base} gives all of the move. Code or data that git "
                "ignores, or a submodule, may have changed."
            )
        for status in (Status.CRASHED, Status.TIMED_OUT):
            if details := self.versions.troubles.get(status):
                yield f"A mix of the two versions was left out, since {details.splitlines()[0]}."

    def _find_edits(self) -> list[Assertion]:
        """Returns the values whose move no mix of the edits gives in full."""
        say, open_values = self.versions.reruns.invocation.say, list(self.values)
        unexplained: list[Assertion] = []
        while open_values:
            # The cheapest test finds edits, which may then account for the others too.
            test = min((x.test for x in open_values), key=lambda x: self.versions.tests[x].seconds)
            own = [value for value in open_values if value.test == test]
            edits = self._candidates(own)
            say(f"trying {words.count(len(edits), 'edit')} on {self.versions.tests[test].test}")
            search = Search(self.diff, partial(self._compare, own))
            try:
                search.run(edits)
            finally:
                self._suspects += [x for x in search.culprits if x not in self._suspects]
            together = frozenset[Edit]().union(*(x.after for x in self._suspects))
            unexplained += self._unlike_now(
                frozenset[Edit]().union(*(x.after for x in search.culprits)), own
            )
            open_values = self._unlike_now(together, [x for x in open_values if x.test != test])
        say(f"judging {words.count(len(self._suspects), 'edit')}")
        self._judged, self._suspects = self._joined(self._judge_all(self._suspects)), []
        for judged in list(self._judged):
            narrowed = self._narrowed(judged)
            self._judged.remove(judged)
            self._judged += narrowed
        return unexplained

    def _candidates(self, values: list[Assertion]) -> list[Edit]:
        """Without the functions that the test doesn't call, unless the others fall short."""
        functions = self.versions.functions_called(values[0].test)
        called = {(os.path.realpath(file), line) for file, line in functions}
        likely = [
            edit
            for edit in self.diff.edits
            if not (edit.is_function and edit.new)
            or (str(self.diff.top / edit.file), edit.line) in called
        ]
        return self.diff.edits if self._unlike_now(frozenset(likely), values) else likely

    def _unlike_now(self, mix: Mix, values: list[Assertion]) -> list[Assertion]:
        now, mixed = self.versions.run([(None, "plain"), (mix, "plain")], _tests_of(values))
        return [x for x in values if not self.versions.are_same(x, now[x.test], mixed[x.test])]

    def _compare(self, values: list[Assertion], before: Mix, mixes: Sequence[Mix]) -> list[Outcome]:
        jobs = [(mix, "plain") for mix in (before, *mixes)]
        first, *results = self.versions.run(jobs, _tests_of(values))
        outcomes = []
        for result in results:
            same = [self.versions.are_same(x, first[x.test], result[x.test]) for x in values]
            if None in same:
                rerun = result[values[same.index(None)].test]
                self.versions.troubles.setdefault(rerun.status, rerun.details)
            outcomes.append(
                Outcome.BROKEN if None in same else Outcome.SAME if all(same) else Outcome.MOVED
            )
        return outcomes

    def _judge_all(
        self, culprits: Sequence[Culprit], values: Sequence[Assertion] = ()
    ) -> list[Judged]:
        values = values or self.values
        mixes = [mix for culprit in culprits for mix in (culprit.before, culprit.after)]
        results = iter(self.versions.run([(mix, "plain") for mix in mixes], _tests_of(values)))
        moved = [
            [x for x in values if self.versions.are_same(x, old[x.test], new[x.test]) is False]
            for old, new in zip(results, results, strict=True)
        ]
        # Side by side, which `judge` alone couldn't do.
        if all(own == moved[0] for own in moved) and moved and moved[0]:
            for ways in ways_to_judge(has_torch=self.has_torch)[:1]:
                self.versions.run([(x, way) for x in mixes for way in ways], _tests_of(moved[0]))
        judged = []
        for culprit, own in zip(culprits, moved, strict=True):
            pairs = [(value, value) for value in own]
            found = self.versions.judge(
                culprit.before, culprit.after, pairs, has_torch=self.has_torch
            )
            judged.append(Judged(culprit, dict(zip(own, found, strict=True))))
        return judged

    def _joined(self, judged: list[Judged]) -> list[Judged]:
        """Edits that each change the result may undo each other, as a change of units does."""
        changed = [x for x in judged if x.verdict is Verdict.CHANGED]
        pairs = [pair for pair in combinations(changed, 2) if _are_linked(*pair)][:_MOST_PAIRS]
        for group in [*pairs, *([tuple(changed)] if changed[1:] else [])]:
            if all(each in judged for each in group):
                edits = frozenset[Edit]().union(*(each.culprit.edits for each in group))
                before = frozenset[Edit]().union(*(each.culprit.before for each in group)) - edits
                values = list({value: None for each in group for value in each.values})
                if Outcome.BROKEN in self._compare(values, before, [before | edits]):
                    continue
                [joint] = self._judge_all([Culprit(edits, before)], values)
                if joint.verdict in (Verdict.ROUNDING, Verdict.LESS_ACCURATE):
                    judged = [each for each in judged if each not in group] + [joint]
        return [each for each in judged if each.values]

    def _narrowed(self, whole: Judged) -> list[Judged]:
        """To its hunks, as far as those run."""
        edits = sorted(whole.culprit.edits, key=lambda edit: (edit.file, edit.line))
        hunks = [hunk for edit in edits for hunk in edit.hunks]
        if len(hunks) == len(edits):
            return [whole]
        values = list(whole.values)
        culprits = Search(self.diff, partial(self._compare, values)).run(
            hunks, whole.culprit.before
        )
        if whole.verdict is Verdict.ROUNDING and culprits:
            guilty = frozenset[Edit]().union(*(culprit.edits for culprit in culprits))
            return [whole._replace(culprit=whole.culprit._replace(edits=guilty))]
        parts = self._joined(self._judge_all(culprits, values))
        # A hunk may look worse or better without the others than the whole definition is.
        is_consistent = parts and min(x.verdict.rank for x in parts) == whole.verdict.rank
        return parts if is_consistent else [whole]


def _are_linked(first: Judged, second: Judged) -> bool:
    return any(are_linked(a, b) for a in first.culprit.edits for b in second.culprit.edits)


def _tests_of(values: Iterable[Assertion]) -> list[int]:
    return sorted({value.test for value in values})
