"""This gathers what the explanation and the review of one session found into one result."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict, replace

from pytest_numgold.capture.names import OUTCOME, place_of_result
from pytest_numgold.capture.value import ValueId
from pytest_numgold.compare.differences import Difference
from pytest_numgold.moved import (
    Cause,
    Ground,
    Judgement,
    MovedValue,
    MovedValues,
    NamedEdit,
    Place,
    Review,
    Verdict,
)
from pytest_numgold.moves.blame import Findings
from pytest_numgold.noise.verdict import worst
from pytest_numgold.report import evidence as wording
from pytest_numgold.results import TestRun

# All searches together may take this many times as long as the tests, and some seconds more. A
# diff of 150 edits takes about 25 runs, and a probe up to 20 times as long as a plain one.
_SLOWDOWN = 500
_SECONDS = 600
_MOST_EXAMPLES = 20  # for one edit, which is what its card on a page has room for


def time_limit(tests: Sequence[TestRun]) -> float:
    return _SECONDS + _SLOWDOWN * sum(test.seconds for test in tests)


def deadline_for(tests: Sequence[TestRun]) -> float:
    return time.monotonic() + time_limit(tests)


class Collector:
    """This collects moved values and edits. An edit that both flags name is listed once."""

    def __init__(self, tests: Sequence[TestRun]) -> None:
        self._tests = tests
        self._notes: dict[str, None] = {}
        self._values: list[tuple[ValueId, MovedValue]] = []
        self._blames: dict[tuple[Place, ...], dict[ValueId, Judgement]] = {}
        self._differences: dict[tuple[Place, ...], Difference] = {}
        self._unexplained: set[ValueId] = set()

    def note(self, text: str) -> None:
        self._notes[text] = None

    def add(self, value: ValueId, cause: Cause, evidence: str, **facts: Any) -> None:
        self._values.append((value, self._moved_value(value, cause, evidence, **facts)))

    def add_judged(self, value: ValueId, cause: Cause, found: Judgement, **facts: Any) -> None:
        self._values.append((value, self._judged_value(value, cause, found, **facts)))

    def _moved_value(self, value: ValueId, cause: Cause, evidence: str, **facts: Any) -> MovedValue:
        test = self._tests[value.test]
        return MovedValue(
            test=test.test,
            name=value.name,
            width=test.width,
            cause=cause,
            evidence=evidence,
            **facts,
        )

    def _judged_value(
        self, value: ValueId, cause: Cause, found: Judgement, **facts: Any
    ) -> MovedValue:
        facts |= {"verdict": found.verdict, "move": found.move}
        if found.example:
            facts |= asdict(found.example)
        return self._moved_value(value, cause, wording.evidence(found), **facts)

    def add_findings(self, findings: Findings, base: str, *, is_python: bool) -> None:
        for blame in findings.blames:
            self._blames.setdefault(blame.places, {}).update(blame.judgements)
            if blame.difference:
                self._differences.setdefault(blame.places, blame.difference)
        self._unexplained |= findings.unexplained
        if findings.unexplained:
            self.note(wording.NO_LINE if is_python else wording.no_mix_text(base))
        for trouble in findings.troubles.values():
            self.note(wording.broken_mix_text(trouble))
        if findings.libraries:
            self.note(wording.libraries_text(findings.libraries))

    def causes_in(self, key: str) -> set[Cause]:
        return {moved.cause for _, moved in self._values if moved.test == key}

    def result(self, review: Review | None) -> MovedValues:
        """Return everything, with the worst first."""
        result = MovedValues(notes=list(self._notes), review=review)
        blames = sorted(self._blames.items(), key=lambda item: worst(item[1].values()).urgency)
        groups: dict[ValueId, list[int]] = {}
        for group, (places, judgements) in enumerate(blames):
            result.edits += self._named_edits(group, places, judgements)
            for value, found in judgements.items():
                if found.ground is not Ground.UNCOMPARED:
                    groups.setdefault(value, []).append(group)
        for value, moved in self._values:
            is_explained = value in groups and value not in self._unexplained
            result.moves.append(
                replace(moved, groups=groups.get(value, []), is_explained=is_explained)
            )
        result.moves.sort(
            key=lambda x: ((x.verdict or Verdict.UNDECIDED).rank, -(x.move or 0), x.test)
        )
        return result

    def _named_edits(
        self, group: int, places: tuple[Place, ...], judgements: dict[ValueId, Judgement]
    ) -> list[NamedEdit]:
        ranked = sorted(
            judgements.items(),
            key=lambda x: (x[1].verdict.rank, _indirectness(x[0].name), -x[1].move),
        )
        value, found = ranked[0]
        moved = [(x, y) for x, y in ranked if y.ground is not Ground.UNCOMPARED]
        label = self._tests[value.test].test + (f" {value.name!r}" if moved else "")
        facts: dict[str, Any] = {
            "verdict": found.verdict,
            "tests": sorted({self._tests[each.test].test for each in judgements}),
            "evidence": f"{label}: {wording.evidence(found)}",
            "group": group,
            "move": worst(judgements.values()).move,
            "values": dict(Counter(each.verdict for _, each in moved)),
        }
        first, *others = (NamedEdit(**asdict(place), **facts) for place in places)
        examples = [self._judged_value(x, Cause.CODE, y) for x, y in moved[:_MOST_EXAMPLES]]
        return [
            replace(first, examples=examples, difference=self._differences.get(places)),
            *others,
        ]


def _indirectness(name: str) -> int:
    """Rank a value. A function's result tells a reader more than what a test has made of it."""
    if place_of_result(name):
        return 0
    return 2 if name == OUTCOME else 1
