"""This gathers what the explanation and the review of one session found into one result."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from pytest_numgold.capture.value import ValueId
from pytest_numgold.moved import (
    Cause,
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


def time_limit(tests: Sequence[TestRun]) -> float:
    return _SECONDS + _SLOWDOWN * sum(test.seconds for test in tests)


def deadline_for(tests: Sequence[TestRun]) -> float:
    return time.monotonic() + time_limit(tests)


class Collector:
    """This collects moved values and edits. An edit that both flags name is listed once."""

    def __init__(self, tests: Sequence[TestRun]) -> None:
        self._tests = tests
        self._result = MovedValues()
        self._values: list[tuple[ValueId, MovedValue]] = []
        self._blames: dict[tuple[Place, ...], dict[ValueId, Judgement]] = {}

    def note(self, text: str) -> None:
        if text not in self._result.notes:
            self._result.notes.append(text)

    def add(self, value: ValueId, cause: Cause, evidence: str, **facts: Any) -> None:
        test = self._tests[value.test]
        moved = MovedValue(
            test=test.test,
            name=value.name,
            width=test.width,
            cause=cause,
            evidence=evidence,
            **facts,
        )
        self._values.append((value, moved))

    def add_judged(self, value: ValueId, cause: Cause, found: Judgement, **facts: Any) -> None:
        self.add(
            value, cause, wording.evidence(found), verdict=found.verdict, move=found.move, **facts
        )

    def add_findings(self, findings: Findings, base: str, *, is_python: bool) -> None:
        for blame in findings.blames:
            self._blames.setdefault(blame.places, {}).update(blame.judgements)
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
        result = self._result
        result.review = review
        blames = sorted(self._blames.items(), key=lambda item: worst(item[1].values()).urgency)
        for group, (places, judgements) in enumerate(blames):
            result.edits += self._named_edits(group, places, judgements)
        for value, moved in self._values:
            moved.groups = [group for group, (_, own) in enumerate(blames) if value in own]
            result.moves.append(moved)
        result.moves.sort(
            key=lambda x: ((x.verdict or Verdict.UNDECIDED).rank, -(x.move or 0), x.test)
        )
        return result

    def _named_edits(
        self, group: int, places: Sequence[Place], judgements: dict[ValueId, Judgement]
    ) -> list[NamedEdit]:
        value, found = min(judgements.items(), key=lambda item: item[1].urgency)
        facts: dict[str, Any] = {
            "verdict": found.verdict,
            "tests": sorted({self._tests[each.test].test for each in judgements}),
            "evidence": f"{self._tests[value.test].test} {value.name!r}: {wording.evidence(found)}",
            "group": group,
            "move": found.move,
            "values": dict(Counter(each.verdict for each in judgements.values())),
        }
        return [NamedEdit(**asdict(place), **facts) for place in places]
