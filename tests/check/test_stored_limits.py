"""What a check against a stored golden reports, beside its verdict."""

from pathlib import Path

import numpy as np
import pytest

from one_golden import KEY, OneGolden, on_two_machines
from pytest_numgold.check.context import Settings
from pytest_numgold.check.stored import check_stored, comparison_for, tolerance_notices
from pytest_numgold.compare.differences import Allowance, Growth
from pytest_numgold.errors import GoldenError
from pytest_numgold.results import Reason, Topic
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.names import manifest_path
from pytest_numgold.values.leaf import Points
from pytest_numgold.values.walk import flatten_ignoring

STEP = 2.0**-50


@pytest.fixture
def golden(tmp_path):
    return on_two_machines(tmp_path)


@pytest.fixture
def empty(tmp_path):
    return OneGolden(tmp_path)


def opened(golden, case=None):
    return Golden(golden.entry, golden.folder, manifest_path(KEY), case)


def reported(golden, value, machine, report=Path("report")):
    return check_stored(golden.capture(value, machine), opened(golden), Settings(report=report))


def parts(*steps):
    return {name: 1.5 + step * STEP for name, step in zip("pqr", steps, strict=False)}


def trace(*steps):
    points = Points()
    points.points = {name: flatten_ignoring(x, ()).leaves for name, x in parts(*steps).items()}
    return points


@pytest.mark.parametrize(
    ("value", "machine", "options", "is_known"),
    [
        ("ref", "a", {}, False),
        ("ref", "c", {}, True),
        ("near", "c", {}, True),
        ("other", "c", {}, False),
        ("ref", "c", {"tol": 1e-3}, True),
        ("near", "c", {"tol": 1e-3}, False),
        ("ref", "c", {"case": "gpu"}, True),
        ("ref", "c", {"mode": "bitwise"}, False),
        ("ref", "c", {"mode": "tolerance"}, False),
    ],
)
def test_known_bits_pass_unread_only_under_the_tolerance_that_they_passed(
    golden, value, machine, options, is_known
):
    check = golden.check(value, machine, **options)
    assert (check.passed, check.known_bits, check.reference_is_own) == (True, is_known, True)


def test_a_machine_whose_record_has_no_bits_is_checked_by_tolerance(golden):
    golden.record("ADD", "near", "c", bitwise=False)
    assert golden.check("other", "c").reason is Reason.RECORDED_AS_VARYING
    assert golden.check("near", "c", mode="bitwise").passed
    assert not golden.check("other", "c", mode="bitwise").passed


def test_a_case_is_unrecorded_only_if_no_record_names_it(empty):
    empty.record("REGEN", "ref", "a", "cpu")
    empty.entry.records[0].reference = "00000000"
    cases = ["CPU".lower(), "amx", "gpu", None]
    reasons = [empty.check("near", "a", case).reason for case in cases]
    assert [x is Reason.UNRECORDED_CASE for x in reasons] == [False, True, True, False]


def test_only_a_failure_lists_the_recorded_widths_and_only_a_new_machine_its_drift(golden):
    checks = [golden.check(value, machine) for value in ("ref", "far") for machine in "ac"]
    assert [check.recorded_widths for check in checks] == [[], [], [1], [1]]
    assert [len(check.drift) for check in checks] == [0, 1, 0, 1]


def test_only_a_report_gets_digests_and_pictures(golden):
    for report in (Path("report"), None):
        capture = golden.capture("far", "a")
        check = reported(golden, "far", "a", report)
        assert (check.digests, check.points) == (capture.digests if report else {}, [])
        comparison = comparison_for(capture, opened(golden), Settings(report=report))
        assert comparison.pictures == bool(report)


def test_only_a_failed_trace_lists_its_points_for_a_report(empty):
    empty.record("REGEN", trace(0, 0), "a")
    assert len(reported(empty, trace(0, 1), "a").points) == 2
    assert not reported(empty, trace(0, 0), "a").points
    assert not reported(empty, trace(0, 1), "a", None).points


@pytest.mark.parametrize(
    ("case", "dtype", "may_differ"),
    [
        (None, "f4", False),
        ("first", "f8", False),
        ("later", "f4", True),
        ("later", "f2", False),
        ("later", "f8", False),
        ("new", "f2", True),
    ],
)
def test_a_later_case_may_have_another_dtype_but_keeps_its_own(golden, case, dtype, may_differ):
    golden.entry.cases = {"first": "float64", "later": "float32"}
    capture = golden.capture(np.ones(1, dtype), "a", case)
    assert comparison_for(capture, opened(golden, case), Settings()).mixed_dtypes == may_differ


@pytest.mark.parametrize(
    ("steps", "machine", "moved", "is_own"),
    [
        ((0, 0, 9), "a", "r", True),
        ((1, 0, 9), "a", "pr", True),
        ((1, 1, 9), "b", "r", True),
        ((9, 1, 0), "b", "p", False),
        ((0, 0, 9), "b", "pqr", False),
        ((1, 1, 9), "c", "r", True),
        ((0, 0, 9), "c", "r", True),
    ],
)
@pytest.mark.parametrize("make", [parts, trace])
def test_a_bitwise_failure_shows_what_moved_from_the_nearest_record(
    empty, steps, machine, moved, is_own, make
):
    empty.record("REGEN", make(0, 0, 0), "a")
    empty.record("ADD", make(1, 1, 0), "b")
    check = empty.check(make(*steps), machine, mode="bitwise")
    paths = dict(zip("pqr", (x.path for x in empty.entry.arrays), strict=True))
    assert [x.path for x in check.differences if x.other_bits] == [paths[x] for x in moved]
    assert (check.passed, check.reference_is_own) == (False, is_own or make is trace)


def test_all_arrays_are_suspect_if_the_starts_of_their_digests_agree_by_chance(empty):
    empty.record("REGEN", parts(0, 0), "a")
    empty.record("ADD", parts(1, 1), "b")
    empty.entry.records[0].bits = "0" * 32
    assert [x.other_bits for x in empty.check(parts(1, 1), "b").differences] == [True, True]


@pytest.mark.parametrize("other", [parts(0), parts(0, 0, 0), parts(0) | {"q": np.ones(2)}])
def test_a_part_that_comes_goes_or_changes_shape_leaves_the_others_unmoved(empty, other):
    empty.record("REGEN", parts(0, 0), "a")
    [found] = empty.check(other, "a").differences
    assert found.problem


def test_no_argument_is_advised_for_a_bitwise_failure(empty):
    value = np.linspace(1, 2, 9)
    empty.record("REGEN", value, "a")
    diagnoses = [empty.check(-value, machine).differences[0].diagnosis for machine in "ab"]
    assert ["to accept that" in text for text in diagnoses] == [False, True]


@pytest.mark.parametrize(("machine", "size"), [("a", 1000), ("b", 1000), ("b", 999)])
def test_a_lost_file_is_noticed_although_no_element_is_compared(empty, tmp_path, machine, size):
    empty.record("REGEN", np.ones(1000), "a")
    [file] = tmp_path.iterdir()
    file.unlink()
    with pytest.raises(GoldenError):
        empty.check(np.ones(size), machine)


def notices(golden, value, machine, **options):
    capture, check = (x(value, machine, **options) for x in (golden.capture, golden.check))
    return list(tolerance_notices(check, capture, opened(golden)))


@pytest.mark.parametrize(
    ("allowance", "topics"),
    [
        (Allowance("calibration", 0.1), []),
        (Allowance("calibration", 2.0), [Topic.EMPTY]),
        (Allowance("calibration", 2.0, near_zero=True), [Topic.RECORD]),
        (Allowance("calibration", 0.1 * 1.5, growth=Growth(0, (1,), (1e-9,))), []),
        (Allowance("calibration", 0.16, growth=Growth(0, (1,), (1e-9,))), [Topic.RECORD]),
    ],
)
def test_a_loose_check_that_passed_gets_one_notice_for_all_its_arrays(empty, allowance, topics):
    value = {name: np.full(2, 1.5) for name in "pq"}
    empty.record("REGEN", value, "a")
    for array in empty.entry.arrays:
        array.tolerance = allowance
    assert [notice.topic for notice in notices(empty, value, "b")] == topics
    assert not notices(empty, value | {"q": np.zeros(3)}, "b")


@pytest.mark.parametrize("reference", ["00000000", "ffffffff"])
def test_only_the_own_record_of_another_reference_is_noticed(golden, reference):
    assert not notices(golden, "near", "b")
    golden.entry.records[0].reference = reference
    [notice] = notices(golden, "near", "b")
    assert "made for another reference" in notice.text
    assert not notices(golden, "near", "c") and not notices(golden, "near", "b", bitwise=False)


@pytest.mark.parametrize("shape", [(1, 4), (4, 1)])
def test_the_same_bytes_in_another_shape_have_moved(empty, shape):
    empty.record("REGEN", {"p": np.ones((2, 2)), "q": 1.5}, "a")
    check = empty.check({"p": np.ones(shape), "q": 2.5}, "a")
    assert [bool(found.problem) for found in check.differences] == [True, False]


def test_only_a_machine_with_a_record_accepts_a_change(golden):
    reasons = [golden.check("other", machine, action="ACCEPT").reason for machine in "ac"]
    assert reasons == [Reason.ACCEPTING, Reason.UNRECORDED]


def test_a_failure_names_the_likeliest_cause_first(empty):
    fields = ["an_unused_library.version", "some_setting"]
    empty.record("REGEN", "ref", "a")
    for environment in empty.environments.values():
        environment.update(dict.fromkeys(fields, "1"))

    def changed(value):
        capture = empty.capture(value, "a")
        capture.environment.update(dict.fromkeys(fields, "2"))
        return [name for name, *_ in check_stored(capture, opened(empty), Settings()).drift]

    assert (changed("near"), changed("far")) == (fields, fields[::-1])
