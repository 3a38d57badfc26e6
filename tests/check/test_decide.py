"""The decision, and the check that follows from it, as tables of states."""

import numpy as np
import pytest

from one_golden import KEY, OneGolden, on_two_machines
from pytest_numgold.check.capture import stage
from pytest_numgold.check.decide import Decision, decide, records_for
from pytest_numgold.check.stored import tolerance_notices
from pytest_numgold.compare.differences import Allowance, Growth
from pytest_numgold.results import Reason
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.names import manifest_path


@pytest.fixture
def golden(tmp_path):
    return on_two_machines(tmp_path)


@pytest.fixture
def accepted(golden):
    """Machine a has accepted other bits, so the record of b is outdated."""
    golden.record("ACCEPT", "other", "a")
    return golden


def decisions(golden, value, machine, **options):
    """In the test and at the commit."""
    live = golden.capture(value, machine, **options)
    records = records_for(golden.entry, live.case, live.environment, golden.environments.get)
    return {decide(each, records) for each in (live, stage(live, golden.staging, "a.py::test"))}


@pytest.mark.parametrize(
    ("value", "machine", "options", "decision"),
    [
        ("ref", "a", {}, Decision.SAME),
        ("near", "b", {}, Decision.SAME),
        ("near", "a", {}, Decision.MOVED),
        ("ref", "b", {}, Decision.MOVED),
        ("far", "a", {}, Decision.MOVED),
        ("ref", "c", {}, Decision.KNOWN),
        ("near", "c", {}, Decision.KNOWN),
        ("other", "c", {}, Decision.NEW),
        ("near", "b", {"case": "gpu"}, Decision.NEW),
        ("ref", "a", {"bitwise": False}, Decision.VARYING),
    ],
)
def test_the_decision(golden, value, machine, options, decision):
    assert decisions(golden, value, machine, **options) == {decision}


def test_a_record_of_another_reference_decides_nothing(golden):
    for record in golden.entry.records:
        record.reference = "00000000"
    assert decisions(golden, "near", "b") == {Decision.NEW}
    assert golden.check("near", "b").reason is Reason.UNUSABLE_RECORD


@pytest.mark.parametrize(
    ("value", "machine", "options", "reason", "method", "passed"),
    [
        ("ref", "a", {}, Reason.RECORDED, "bitwise", True),
        ("near", "a", {}, Reason.RECORDED, "bitwise", False),
        ("near", "c", {}, Reason.UNRECORDED, "tolerance", True),
        ("near", "c", {"tol": 0}, Reason.UNRECORDED, "tolerance", False),
        ("other", "c", {}, Reason.UNRECORDED, "tolerance", True),
        ("far", "c", {}, Reason.UNRECORDED, "tolerance", False),
        ("near", "a", {"case": "gpu"}, Reason.UNRECORDED_CASE, "tolerance", True),
        ("near", "a", {"bitwise": False}, Reason.VARIES, "tolerance", True),
        ("far", "a", {"bitwise": False}, Reason.VARIES, "tolerance", False),
        ("near", "a", {"mode": "tolerance"}, Reason.FORCED_TOLERANCE, "tolerance", True),
        ("near", "a", {"mode": "bitwise"}, Reason.RECORDED, "bitwise", False),
        ("near", "c", {"mode": "bitwise"}, Reason.FORCED_BITWISE, "bitwise", True),
        ("other", "c", {"mode": "bitwise"}, Reason.FORCED_BITWISE, "bitwise", False),
        ("ref", "a", {"action": "ACCEPT"}, Reason.RECORDED, "bitwise", True),
        ("near", "a", {"action": "ACCEPT"}, Reason.ACCEPTING, "tolerance", True),
        ("far", "a", {"action": "ACCEPT"}, Reason.ACCEPTING, "tolerance", False),
        ("near", "a", {"action": "ADD"}, Reason.RECORDED, "bitwise", False),
    ],
)
def test_the_check(golden, value, machine, options, reason, method, passed):
    check = golden.check(value, machine, **options)
    assert (check.reason, check.method, check.passed) == (reason, method, passed)


@pytest.mark.parametrize(
    ("value", "mode", "reason", "passed"),
    [
        ("near", "auto", Reason.RECORDED, True),
        ("other", "auto", Reason.OUTDATED, True),
        ("far", "auto", Reason.OUTDATED, False),
        ("other", "bitwise", Reason.FORCED_BITWISE, True),
        (1.5 + 2**-48, "bitwise", Reason.FORCED_BITWISE, False),
    ],
)
def test_the_check_on_a_machine_whose_record_is_outdated(accepted, value, mode, reason, passed):
    check = accepted.check(value, "b", mode=mode)
    assert (check.reason, check.passed) == (reason, passed)


@pytest.mark.parametrize(
    ("value", "machine", "is_own"), [("far", "a", True), ("far", "b", False), ("far", "c", True)]
)
def test_a_failure_says_whether_this_machine_had_the_references_bits(
    golden, value, machine, is_own
):
    assert golden.check(value, machine).reference_is_own is is_own


def notices(golden, value, machine, case=None):
    stored = Golden(golden.entry, golden.folder, manifest_path(KEY), case)
    capture = golden.capture(value, machine, case)
    found = tolerance_notices(golden.check(value, machine, case), capture, stored)
    return [notice.text for notice in found]


def test_only_the_lost_environments_of_the_same_case_are_noticed(golden):
    golden.record("ADD", "near", "d", "gpu", is_first=False)
    [record] = (x for x in golden.entry.records if x.case)
    del golden.environments[record.environment]
    assert len(notices(golden, "near", "c", "".join(["g", "pu"]))) == 1
    assert not notices(golden, "near", "c")


@pytest.mark.parametrize(("last", "count"), [(0.19, 0), (0.21, 1)])
def test_a_tolerance_that_grows_past_a_tenth_of_the_value_is_noticed(tmp_path, last, count):
    path = np.linspace(1, 2, 100)
    (golden := OneGolden(tmp_path)).record("REGEN", path, "a")
    growth = Growth(0, (50, 100), (1e-9, last))
    golden.entry.arrays[0].tolerance = Allowance("calibration", last, growth=growth)
    assert len(notices(golden, path + 1e-12, "b")) == count
