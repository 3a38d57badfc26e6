"""A run as JSON. docs/reports.md describes the form; additions keep its version."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from pytest_numgold.compare.records import Change, TestResult
from pytest_numgold.environment.record import Environment, environment_id

REPORT_VERSION = 1


def json_report(
    results: Sequence[TestResult], changes: Sequence[Change], refusals: Mapping[str, str]
) -> bytes:
    environments: dict[str, Environment] = {}
    tests: list[dict[str, Any]] = msgspec.to_builtins(list(results))
    for check in (check for test in tests for check in test["checks"]):
        environment = check["environment"]
        check["environment"] = environment_id(environment)
        environments[check["environment"]] = dict(sorted(environment.items()))
    report = {
        "report_version": REPORT_VERSION,
        "tests": tests,
        "changes": changes,
        "refusals": refusals,
        "environments": dict(sorted(environments.items())),
    }
    return msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n"
