"""`assert_golden`: from a value to a check, a staged recording, or both."""

import sys
from contextlib import suppress
from typing import Literal

from pytest_numgold.compare.options import (
    Compare,
    Ignore,
    Options,
    Tolerance,
    ignored_keys,
    make_options,
)
from pytest_numgold.compare.records import Check, Notice, Reason, Topic
from pytest_numgold.compare.values import Comparison
from pytest_numgold.environment.fields import Environment
from pytest_numgold.environment.matching import voids_bitwise
from pytest_numgold.errors import DamagedGoldenError, GoldenError
from pytest_numgold.golden.against import check_against
from pytest_numgold.golden.checking import Checker
from pytest_numgold.golden.context import Role
from pytest_numgold.golden.observation import Capture, observe, warn_of_nans
from pytest_numgold.golden.policy import Standing
from pytest_numgold.golden.records import may_calibrate
from pytest_numgold.golden.running import RunningTest, require_test
from pytest_numgold.report.failure import failure_text, missing_text
from pytest_numgold.runtime.real_open import real_files
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.names import manifest_path
from pytest_numgold.values.leaf import snapshot
from pytest_numgold.values.walk import flatten_ignoring

__tracebackhide__ = True


def assert_golden(
    value: object,
    name: str | None = None,
    *,
    tol: Tolerance = None,
    floor: Tolerance = None,
    rtol: Tolerance = None,
    atol: Tolerance = None,
    bitwise: bool | None = None,
    ignore: Ignore = None,
    compare: Compare = None,
    store: Literal["whole", "sketch"] | None = None,
) -> None:
    """Compare `value` with its golden: bitwise in a recorded environment, else within tolerance.

    The tolerances and `compare` take one setting for the whole value, or a dict of them by key.

    Args:
        value: Any nest of arrays, tensors, numbers and strings, or a trace.
        name: Unique within the test. Unnamed calls go by their order.
        tol, floor: Allow `|a - ref| <= tol * max(floor, max|ref|)` in each array.
        rtol, atol: Allow `|a - ref| <= atol + rtol * |ref|` instead.
        bitwise: False for a value that varies from run to run, so that the tolerance applies in
            recorded environments too.
        ignore: Keys of parts that are neither stored nor compared.
        compare: A rule of `up_to`, or a function of `(actual, reference)` that returns the actual
            array aligned to the reference. It applies before the comparison within tolerance.
        store: "sketch" keeps digests and a sketch in place of large arrays.
    """
    test = require_test("assert_golden", name)
    try:
        options = make_options(
            tol=tol,
            floor=floor,
            rtol=rtol,
            atol=atol,
            bitwise=bitwise,
            ignore=ignore,
            compare=compare,
            store=store,
        )
        _refuse_under_given()
        name = test.claim(name)
        with real_files():
            _assert(test, value, name, options)
    except Exception as error:
        test.note_failure(str(name or "an unnamed call"), error)
        raise


def _refuse_under_given() -> None:
    if (
        "hypothesis.control" in sys.modules
        and sys.modules["hypothesis"].currently_in_test_context()
    ):
        raise GoldenError(
            "assert_golden can't run under @given, whose inputs change between runs. "
            "Use @golden_given, which stores them."
        )


def _assert(test: RunningTest, value: object, name: str, options: Options) -> None:
    layers = [*test.marked(), options]
    flat = flatten_ignoring(value, ignored_keys(layers))
    options.require_matches(flat.paths)
    test.paths.update(flat.paths)
    environment = test.environment({leaf.device for leaf in flat.leaves.values()})
    repeats = next((x.bitwise for x in reversed(layers) if x.bitwise is not None), True)
    by_environment = Reason.CUDNN_BENCHMARK if voids_bitwise(environment) else None
    varies = by_environment if repeats else Reason.VARIES
    asserted = Capture(name, flat.leaves, layers, varies, test.case, flat.in_format_1)
    _compare_with_earlier_repeat(test, asserted, environment)
    if test.is_rehearsal:
        return
    check = _check(test, asserted, environment)
    test.checks.append(check)
    if not check.passed and not check.against:
        is_missing = check.method == "missing"
        # A test that has other goldens wasn't renamed.
        if test.manifest is None or not is_missing:
            check.move = test.collected.moves.find(
                test.key, asserted, environment, is_missing=is_missing
            )
    if check.method == "missing":
        file = test.context.files.show(manifest_path(test.key))
        raise AssertionError(missing_text(name, file, check.move))
    if not check.passed:
        raise AssertionError(failure_text(check))
    if staging := test.context.staging:
        observation = observe(asserted, environment, staging, test.key)
        entry = None
        with suppress(DamagedGoldenError):  # the recording deals with that
            entry = test.entry(name)
        if (former := asserted.as_recorded(entry)) is not asserted:
            observation.former = observe(former, environment, staging, test.key)
        observation.wants_probes = may_calibrate(test.context.policy, entry, observation)
        test.observations.append(observation)
        if check.method == "recording":
            check.digests = observation.digests
            warn_of_nans(asserted, observation.entry.arrays)


def _check(test: RunningTest, asserted: Capture, environment: Environment) -> Check:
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
    golden = Golden(
        entry.without(asserted.ignore), context.folder, manifest_path(test.key), test.case
    )
    checker = Checker(asserted, environment, golden, context.policy)
    check = checker.run()
    test.notices += checker.notices(check)
    if len(golden.entry.records) < len(entry.records):
        text = (
            f"the golden {asserted.name!r} holds parts that are now ignored, so some of its "
            "records can't be used. --add-goldens deletes those parts and records it again."
        )
        test.notices.append(Notice(Topic.RECORD, text))
    if context.policy.report:
        check.golden = entry.stamp
        check.points = [*checker.asserted.leaves] if check.traced and not check.passed else []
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
    test: RunningTest, asserted: Capture, environment: Environment
) -> None:
    if test.repeat is None:
        return
    earlier = test.repeat.values.get(asserted.name)
    if earlier is None:
        test.repeat.values[asserted.name] = snapshot(asserted.leaves)
        return
    policy = test.context.policy
    comparison = Comparison(asserted.rules, policy.defaults, pictures=policy.report)
    if failures := comparison.run_live(asserted.leaves, earlier, bitwise=not asserted.varies):
        check = Check(asserted.name, "repeat", False, environment, traced=asserted.traced)
        check.differences = failures
        test.checks.append(check)
        raise AssertionError(failure_text(check))
