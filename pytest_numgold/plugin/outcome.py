"""What a process that ran tests tells the controller."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pytest_numgold.compare.records import Check
    from pytest_numgold.environment.record import Environment
    from pytest_numgold.store.staged import Observation

# The attribute of a teardown report that carries an Outcome. Unlike user_properties, it stays
# out of JUnit XML.
ATTRIBUTE = "numgold"


class Outcome(NamedTuple):
    """One test at one width."""

    key: str
    nodeid: str
    width: int | None
    selected_widths: list[int | None]
    passed: bool  # from setup to teardown
    in_full: bool  # no subtest was skipped
    seconds: float
    names: list[str]
    used_all: bool  # its manifest is known to hold no other entry
    stragglers: str  # pools that had another width
    environment: Environment | None  # at its end, when that is news to a recording
    checks: list[Check]
    observations: list[Observation]

    def to_builtins(self) -> dict[str, Any]:
        """xdist carries nothing else."""
        data = self._asdict()
        if self.checks or self.observations:
            import msgspec

            data |= {name: msgspec.to_builtins(data[name]) for name in ("checks", "observations")}
        return data

    @staticmethod
    def from_builtins(data: dict[str, Any]) -> Outcome:
        outcome = Outcome(**data)
        if not (outcome.checks or outcome.observations):
            return outcome
        import msgspec

        from pytest_numgold.compare.records import Check
        from pytest_numgold.store.staged import Observation

        return outcome._replace(
            checks=msgspec.convert(outcome.checks, list[Check]),
            observations=msgspec.convert(outcome.observations, list[Observation]),
        )


class Ledger:
    """The outcomes of a whole run."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str], Outcome] = {}
        self._crashed: set[str] = set()
        self.environments: list[Environment] = []

    def add(self, worker: str, outcome: Outcome) -> None:
        """A rerun takes the place of the attempt before it."""
        self._latest[outcome.nodeid, worker] = outcome
        if outcome.environment and outcome.environment not in self.environments:
            self.environments.append(outcome.environment)

    def add_crash(self, nodeid: str) -> None:
        self._crashed.add(nodeid)

    def by_test(self) -> dict[str, list[Outcome]]:
        """In an order that no scheduler changes: by key, then the reference's width first."""
        tests: dict[str, list[Outcome]] = {}
        for (nodeid, _), outcome in sorted(self._latest.items(), key=lambda pair: pair[0]):
            crashed = nodeid in self._crashed
            runs = tests.setdefault(outcome.key, [])
            runs.append(outcome._replace(passed=False) if crashed else outcome)
        for runs in tests.values():
            runs.sort(key=lambda run: run.selected_widths.index(run.width))
        return dict(sorted(tests.items()))


def passed_everywhere(runs: list[Outcome]) -> bool:
    ran = {run.width for run in runs}
    return all(run.passed for run in runs) and ran.issuperset(runs[0].selected_widths)
