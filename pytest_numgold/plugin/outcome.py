"""What a process that ran tests tells the controller."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

if TYPE_CHECKING:
    from pytest_numgold.compare.findings import Explanation
    from pytest_numgold.compare.records import Check, Notice
    from pytest_numgold.environment.fields import Environment
    from pytest_numgold.store.staged import StagedCapture

# The attribute of a teardown report that carries an Outcome. Unlike user_properties, it stays
# out of JUnit XML.
ATTRIBUTE = "numgold"
_RECORDS = ("checks", "observations", "notices", "explanations")


class Outcome(NamedTuple):
    """One test at one width."""

    key: str
    home: tuple[str, str]  # the root and the folder of its golden
    golden: str  # the key of its golden, which the cases of `golden(across=...)` share
    position: int  # among those cases
    nodeid: str
    width: int | None
    selected_widths: list[int | None]
    planned_widths: list[int]
    passed: bool  # from setup to teardown
    skipped: bool  # or it is xfail
    seconds: float
    unresized_pools: str  # pools that had another width
    environment: Environment | None  # at its end, when that is news to a recording
    checks: list[Check]
    observations: list[StagedCapture]
    notices: list[Notice]
    explanations: list[Explanation]

    def to_builtins(self) -> dict[str, Any]:
        """xdist carries nothing else."""
        data = self._asdict()
        for name in filter(data.get, _RECORDS):
            import msgspec

            data[name] = msgspec.to_builtins(data[name])
        return data

    @staticmethod
    def from_builtins(data: dict[str, Any]) -> Outcome:
        if not any(map(data.get, _RECORDS)):
            return Outcome(**data)
        import msgspec

        from pytest_numgold.compare.findings import Explanation
        from pytest_numgold.compare.records import Check, Notice
        from pytest_numgold.store.staged import StagedCapture

        kinds = list[Check], list[StagedCapture], list[Notice], list[Explanation]
        records = zip(_RECORDS, kinds, strict=True)
        return Outcome(**data | {name: msgspec.convert(data[name], kind) for name, kind in records})


class Ledger:
    """The outcomes of a whole run."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str], Outcome] = {}
        self._failed: set[str] = set()
        self.environments: list[Environment] = []

    def add(self, worker: str, outcome: Outcome) -> None:
        """A rerun takes the place of the attempt before it."""
        self._latest[outcome.nodeid, worker] = outcome
        if outcome.environment and outcome.environment not in self.environments:
            self.environments.append(outcome.environment)

    def add_failure(self, nodeid: str) -> None:
        """One that the test's own outcome doesn't show, such as the crash of its worker."""
        self._failed.add(nodeid)

    def by_test(self) -> dict[str, list[Outcome]]:
        """In an order that no scheduler changes: by key, then the reference's width first."""
        tests: dict[str, list[Outcome]] = {}
        for (nodeid, _), outcome in sorted(self._latest.items(), key=lambda pair: pair[0]):
            failed = nodeid in self._failed
            runs = tests.setdefault(outcome.key, [])
            runs.append(outcome._replace(passed=False, skipped=False) if failed else outcome)
        for runs in tests.values():
            runs.sort(key=lambda run: run.selected_widths.index(run.width))
        return dict(sorted(tests.items()))


def left_out_widths(runs: list[Outcome]) -> list[int] | None:
    """Those that were deselected. None where only a pasted id or `--lf` named any width."""
    planned, selected = runs[0].planned_widths, runs[0].selected_widths
    if not planned and selected != [None]:
        return None
    return [width for width in planned if width not in selected]


def passed_everywhere(runs: list[Outcome]) -> bool:
    ran = {run.width for run in runs}
    return all(run.passed for run in runs) and ran.issuperset(runs[0].selected_widths)


def report_error(config: pytest.Config, key: str, nodeid: str, text: str) -> None:
    """For a test that has ended, so that the counts, the exit code and JUnit XML all show it."""
    file, _, name = key.partition("::")
    report = pytest.TestReport(nodeid, (file, None, name), {}, "failed", text, "teardown")
    config.hook.pytest_runtest_logreport(report=report)
