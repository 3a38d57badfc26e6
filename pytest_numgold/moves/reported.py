"""The JSON report of an earlier run can stand in for a base that can't run beside the tests."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from pytest_numgold.capture.value import Value
from pytest_numgold.check.context import Context
from pytest_numgold.environment.matching import drift, lasting_fields
from pytest_numgold.errors import UsageError
from pytest_numgold.report.evidence import other_environment_text
from pytest_numgold.report.json import ReportedTest, read_report
from pytest_numgold.results import GoldenRevision, TestRun


class ReportedTests:
    """This finds each test of the session in a report."""

    def __init__(
        self, path: Path, context: Context, session: Callable[[], Sequence[TestRun]]
    ) -> None:
        """It raises UsageError unless the file is a report of golden checks from this machine."""
        self._session = session
        try:
            self._tests = read_report(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(
                f"--golden-against can't read {path} as a --golden-report: {error}"
            ) from None
        runs = (run for widths in self._tests.values() for run in widths.values())
        any_check = next((check for run in runs for check in run.checks), None)
        if any_check is None:
            raise UsageError(f"--golden-against: {path} holds no golden check")
        if changes := drift(any_check.environment, lasting_fields(context.environment(set()))):
            raise UsageError(other_environment_text(path.name, changes))

    def look_up(self, run: TestRun) -> tuple[dict[str, Value], bool]:
        """Return the values that a test had, and whether it passed or wasn't there at all."""
        reported = self._find(run)
        if reported is None:
            return {}, True
        checks = reported.checks
        return {
            x.name: Value(x.digests, environment=x.environment) for x in checks
        }, reported.passed

    def golden_of(self, run: TestRun, name: str) -> GoldenRevision | None:
        reported = self._find(run)
        checks = reported.checks if reported else ()
        return next((check.golden for check in checks if check.name == name), None)

    def _find(self, run: TestRun) -> ReportedTest | None:
        widths = self._tests.get(run.test) or self._tests.get(self._old_key(run), {})
        # One at another width gets as far as the comparison of environments, which refuses it.
        return widths.get(run.width) or next(iter(widths.values()), None)

    def _old_key(self, run: TestRun) -> str:
        """Return the key of the test that had this one's golden, as before `numgold mv`."""
        check = next((check for check in run.checks if check.golden), None)
        if check is None or check.golden is None:
            return ""
        keys = self._unclaimed.get((check.name, check.golden.reference), ())
        alike = [key for key in keys if key.partition("[")[2] == run.test.partition("[")[2]]
        return alike[0] if len(alike) == 1 else ""

    @cached_property
    def _unclaimed(self) -> dict[tuple[str, str], set[str]]:
        """Return the keys that the session lacks, by the names and references of their goldens."""
        present = {run.test for run in self._session()}
        unclaimed: dict[tuple[str, str], set[str]] = {}
        for key in self._tests.keys() - present:
            for check in (x for run in self._tests[key].values() for x in run.checks):
                if check.golden:
                    unclaimed.setdefault((check.name, check.golden.reference), set()).add(key)
        return unclaimed
