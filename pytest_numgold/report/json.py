"""This writes a run as JSON, and reads it back as a base.

docs/development/format.md describes the form. Additions keep its version.
"""

import json
from typing import Any, Literal

import msgspec

from pytest_numgold.environment.fields import Environment, environment_id
from pytest_numgold.moved import State
from pytest_numgold.report.model import Report, environment_changes
from pytest_numgold.results import GoldenRevision

REPORT_VERSION = 1
_TEST_FIELDS = ("test", "width", "passed", "checks", "accuracies", "notices", "explanations")


def json_report(content: Report) -> bytes:
    environments: dict[str, Environment] = {}
    chosen = [{name: getattr(run, name) for name in _TEST_FIELDS} for run in content.results]
    tests: list[dict[str, Any]] = msgspec.to_builtins(chosen)
    for check in (check for test in tests for check in test["checks"]):
        environment = check["environment"]
        check["environment"] = environment_id(environment)
        environments[check["environment"]] = dict(sorted(environment.items()))
    report: dict[str, Any] = {
        "report_version": REPORT_VERSION,
        "environment_changes": [x._asdict() for x in environment_changes(content.checks)],
        "tests": tests,
        "changes": content.changes,
        "refusals": content.refusals,
        "environments": dict(sorted(environments.items())),
    }
    if content.outcome:
        report["outcome"] = content.outcome._asdict()
    if moved := content.moved:
        report |= {"moves": moved.moves, "edits": moved.edits, "explanation_notes": moved.notes}
        if review := moved.review:
            has_passed = not review.has_failed(strict=content.is_strict)
            counts = msgspec.structs.asdict(review)
            others = review.other_edits
            report["review"] = counts | {
                "quiet_edits": sum(x.state in (State.SAME, State.INTERNAL) for x in others),
                "unexecuted_edits": [
                    f"{x.file}:{x.lines[0]}" for x in others if x.state is State.NOT_RUN
                ],
                "notes": moved.notes,
                "passed": has_passed,
            }
    return msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n"


class ReportedCheck(msgspec.Struct):
    """This is what a base needs of one check in a report."""

    name: str
    environment: Any  # an id in the file, and its fields once it is read
    digests: dict[str, str]
    golden: GoldenRevision | None = None


class ReportedTest(msgspec.Struct):
    """This is one test at one width in a report."""

    test: str
    width: int | None
    passed: bool
    checks: list[ReportedCheck]


class _Report(msgspec.Struct):
    """This is the part of a report that is read back."""

    report_version: Literal[1]
    tests: list[ReportedTest]
    environments: dict[str, Environment]


def read_report(content: bytes) -> dict[str, dict[int | None, ReportedTest]]:
    """Return a report's tests by key and width. Raise ValueError for anything but a report."""
    report = msgspec.convert(json.loads(content), _Report)
    tests: dict[str, dict[int | None, ReportedTest]] = {}
    for test in report.tests:
        for check in test.checks:
            if check.environment not in report.environments:
                raise ValueError(f"it lacks the environment {check.environment}")
            check.environment = report.environments[check.environment]
        tests.setdefault(test.test, {})[test.width] = test
    return tests
