"""`assert_golden`: from a value to a check, a staged recording, or both."""

import sys
from contextlib import suppress

from pytest_numgold.compare.nests import Comparison
from pytest_numgold.compare.records import Check, Notice, Reason, Topic
from pytest_numgold.compare.rule import Rule, make_rule, override
from pytest_numgold.environment.matching import voids_bitwise
from pytest_numgold.environment.record import Environment
from pytest_numgold.errors import DamagedGoldenError, GoldenError
from pytest_numgold.golden.against import check_against
from pytest_numgold.golden.checking import Checker
from pytest_numgold.golden.context import Role
from pytest_numgold.golden.observation import Asserted, observe, warn_of_nans
from pytest_numgold.golden.policy import Standing
from pytest_numgold.golden.running import RunningTest, require_test
from pytest_numgold.report.failure import failure_text, missing_text
from pytest_numgold.store.folder import Version
from pytest_numgold.store.names import manifest_path
from pytest_numgold.values.leaf import snapshot
from pytest_numgold.values.walk import flatten

__tracebackhide__ = True


def assert_golden(
    value: object,
    name: str | None = None,
    *,
    tol: float | None = None,
    floor: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    bitwise: bool | None = None,
) -> None:
    """Compare `value` with its golden: bitwise in a recorded environment, else within tolerance.

    Args:
        value: Any nest of arrays, tensors, numbers and strings, or a trace.
        name: Unique within the test. Unnamed calls go by their order.
        tol, floor: Allow `|a - ref| <= tol * max(floor, max|ref|)` in each array.
        rtol, atol: Allow `|a - ref| <= atol + rtol * |ref|` instead.
        bitwise: False for a value that varies from run to run, so that the tolerance applies in
            recorded environments too.
    """
    test = require_test("assert_golden", name)
    try:
        rule = make_rule(tol=tol, floor=floor, rtol=rtol, atol=atol)
        _refuse_misuse(bitwise)
        name = test.claim(name)
        _assert(test, value, name, rule, bitwise)
    except Exception as error:
        test.note_failure(str(name or "an unnamed call"), error)
        raise


def _refuse_misuse(bitwise: object) -> None:
    if (
        "hypothesis.control" in sys.modules
        and sys.modules["hypothesis"].currently_in_test_context()
    ):
        raise GoldenError(
            "assert_golden can't run under @given, whose inputs change between runs. "
            "Use @golden_given, which stores them."
        )
    if bitwise not in (None, True, False):
        raise TypeError(f"bitwise must be True or False, not {bitwise!r}")


def _assert(test: RunningTest, value: object, name: str, rule: Rule, bitwise: bool | None) -> None:
    marked_rule, marked_bitwise = test.marked()
    leaves = flatten(value)
    environment = test.environment({leaf.device for leaf in leaves.values()})
    repeats = next(wish for wish in (bitwise, marked_bitwise, True) if wish is not None)
    by_environment = Reason.CUDNN_BENCHMARK if voids_bitwise(environment) else None
    asserted = Asserted(
        name,
        leaves,
        override(marked_rule, rule),
        varies=by_environment if repeats else Reason.VARIES,
    )
    _compare_with_earlier_repeat(test, asserted, environment)
    if test.is_rehearsal:
        return
    check = _check(test, asserted, environment)
    test.checks.append(check)
    if check.method == "missing":
        file = test.context.files.show(manifest_path(test.key))
        raise AssertionError(missing_text(name, file))
    if not check.passed:
        raise AssertionError(failure_text(check))
    if staging := test.context.staging:
        observation = observe(asserted, environment, staging, test.key)
        with suppress(DamagedGoldenError):  # the recording deals with that
            if (former := asserted.as_recorded(test.entry(name))) is not asserted:
                observation.former = observe(former, environment, staging, test.key)
        test.observations.append(observation)
        if check.method == "recording":
            check.digests = observation.digests
            warn_of_nans(asserted, observation.entry.arrays)


def _check(test: RunningTest, asserted: Asserted, environment: Environment) -> Check:
    context = test.context
    if context.policy.replaces(Standing.CHANGED) or context.role is Role.CHILD:
        check = Check(asserted.name, "recording", True, environment)
        with suppress(DamagedGoldenError):
            if context.role is Role.CHILD and (entry := test.entry(asserted.name)):
                check.golden = entry.stamp
        return check
    entry = test.entry(asserted.name)
    if entry is None:
        adding = context.policy.replaces(Standing.ABSENT)
        return Check(asserted.name, "recording" if adding else "missing", adding, environment)
    golden = Version(entry, context.folder, manifest_path(test.key))
    checker = Checker(asserted, environment, golden, context.policy)
    check = checker.run()
    test.notices += checker.notices(check)
    if context.policy.report:
        check.golden = entry.stamp
    if test.baseline and check.passed:
        check_against(test.baseline, asserted, golden, check, checker.comparison)
    if not context.owner.has_project_of(entry, test.key):
        text = (
            f"{asserted.name!r} was checked against a golden of another project that shares the "
            "folder. --regen-goldens records this project's own beside it."
        )
        test.notices.append(Notice(Topic.RECORD, text))
    return check


def _compare_with_earlier_repeat(
    test: RunningTest, asserted: Asserted, environment: Environment
) -> None:
    if test.repeat is None:
        return
    earlier = test.repeat.values.get(asserted.name)
    if earlier is None:
        test.repeat.values[asserted.name] = snapshot(asserted.leaves)
        return
    policy = test.context.policy
    comparison = Comparison(asserted.rule, policy.defaults, pictures=policy.report)
    if failures := comparison.run_live(asserted.leaves, earlier, bitwise=not asserted.varies):
        check = Check(asserted.name, "repeat", False, environment, traced=asserted.traced)
        check.differences = failures
        test.checks.append(check)
        raise AssertionError(failure_text(check))
