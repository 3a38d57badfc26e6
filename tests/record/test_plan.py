"""What a recording makes of a golden, as tables of states."""

from math import inf, nan

import numpy as np
import pytest

from one_golden import VALUES, OneGolden, on_two_machines
from pytest_numgold.check.decide import Update
from pytest_numgold.errors import DamagedGoldenError, GoldenError
from pytest_numgold.record.guards import LostNumbersError


@pytest.fixture
def golden(tmp_path):
    return on_two_machines(tmp_path)


@pytest.mark.parametrize(
    ("action", "value", "machine", "update", "reference", "records"),
    [
        # The same bits as its own record.
        ("CHECK", "near", "b", Update.KEEP, "ref", "a b"),
        ("ADD", "near", "b", Update.ADD_RECORD, "ref", "a b"),
        ("ACCEPT", "near", "b", Update.ADD_RECORD, "ref", "a b"),
        ("REGEN", "near", "b", Update.ADD_RECORD, "ref", "a b"),
        # Other bits than its own record.
        ("CHECK", "other", "b", Update.KEEP, "ref", "a b"),
        ("ADD", "other", "b", Update.ADD_RECORD, "ref", "a b"),
        ("ACCEPT", "other", "b", Update.RENEW_RECORD, "ref", "a* b"),
        ("ACCEPT", "ref", "b", Update.RENEW_RECORD, "ref", "a* b"),
        ("REGEN", "other", "b", Update.REPLACE, "other", "b"),
        ("REGEN", "far", "b", Update.REPLACE, "far", "b"),
        # The bits of another machine.
        ("CHECK", "near", "c", Update.KEEP, "ref", "a b"),
        ("ADD", "near", "c", Update.ADD_RECORD, "ref", "a b c"),
        ("ACCEPT", "near", "c", Update.ADD_RECORD, "ref", "a b c"),
        ("REGEN", "near", "c", Update.ADD_RECORD, "ref", "a b c"),
        # New bits on a new machine.
        ("CHECK", "other", "c", Update.KEEP, "ref", "a b"),
        ("ADD", "other", "c", Update.ADD_RECORD, "ref", "a b c"),
        ("ACCEPT", "other", "c", Update.RENEW_RECORD, "ref", "a* b* c"),
        ("REGEN", "other", "c", Update.REPLACE, "other", "c"),
    ],
)
def test_the_plan(golden, action, value, machine, update, reference, records):
    assert golden.record(action, value, machine).update is update
    assert (golden.entry.arrays[0].values, golden.records()) == ([VALUES[reference]], records)
    # Only an update that says so has changed what the machine is held to.
    is_renewed = update in (Update.RENEW_RECORD, Update.REPLACE)
    if machine == "b":
        assert golden.check(value, "b").passed == (is_renewed or value == "near")


@pytest.mark.parametrize(
    ("action", "value", "update", "records"),
    [
        ("CHECK", "other", Update.KEEP, "a b"),
        ("ADD", "other", Update.ADD_RECORD, "a b c"),
        ("ACCEPT", "other", Update.ADD_RECORD, "a b c"),
        ("REGEN", "other", Update.ADD_RECORD, "a b c"),
        ("REGEN", "far", Update.REPLACE, "c"),
    ],
)
def test_bits_that_vary_replace_the_reference_only_beyond_tolerance(
    golden, action, value, update, records
):
    assert golden.record(action, value, "c", bitwise=False).update is update
    assert golden.records() == records


@pytest.mark.parametrize("machine", "bc")
@pytest.mark.parametrize("action", ["CHECK", "ADD", "ACCEPT"])
def test_the_commit_checks_the_tolerance_again(golden, action, machine):
    """Another recording may have changed the golden since the test passed."""
    with pytest.raises(GoldenError, match="beyond its tolerance as that stands now"):
        golden.record(action, "far", machine)


@pytest.mark.parametrize("action", ["CHECK", "ADD", "ACCEPT", "REGEN"])
def test_only_adding_and_regenerating_make_a_golden(tmp_path, action):
    if action in ("ADD", "REGEN"):
        assert OneGolden(tmp_path).record(action, "ref", "a").update is Update.REPLACE
    else:
        with pytest.raises(GoldenError, match="was deleted during this run"):
            OneGolden(tmp_path).record(action, "ref", "a")


@pytest.mark.parametrize("action", ["CHECK", "ADD", "ACCEPT", "REGEN"])
def test_only_regenerating_repairs_damage(golden, action):
    golden.entry.arrays[0].values = [7.0]
    if action == "REGEN":
        assert golden.record(action, "far", "a").is_repaired
    else:
        with pytest.raises(DamagedGoldenError):
            golden.record(action, "ref", "a")


@pytest.mark.parametrize("action", ["ADD", "ACCEPT", "REGEN"])
def test_a_later_case_that_ignores_a_part_leaves_it_to_the_others(tmp_path, action):
    golden, later = OneGolden(tmp_path), {"case": "fast", "ignore": "n"}
    golden.record("REGEN", {"x": 1.5, "n": 7}, "a", "ref")
    value = {"x": VALUES["near"], "n": 8}
    golden.record(action, value, "a", is_first=False, **later)
    assert [array.path for array in golden.entry.arrays] == ["['n']", "['x']"]
    assert not golden.check({"x": 1.5, "n": 8}, "a", "ref").passed
    check = golden.check(value, "a", **later)
    assert (check.method, check.passed) == ("bitwise", True)
    assert not golden.check({"x": 1.5, "n": 8}, "a", **later).passed


@pytest.mark.parametrize(
    ("old", "new", "is_refused"),
    [
        ([1.0, 2.0], [nan, nan], True),
        ([1.0, 2.0], [1.0, nan], True),
        ([1.0, 2.0], [1.0, inf, 3.0], True),
        ([1.0, nan], [nan, nan], True),
        (3, nan, True),
        ({"a": 1.0, "b": nan}, {"a": nan, "b": nan}, True),
        ([1.0, nan], [nan, 2.0], False),  # a mask may move
        ([nan, nan], [1.0, 2.0], False),
        ({"a": 1.0}, {"a": 2.0, "b": nan}, False),
    ],
)
@pytest.mark.parametrize("store", ["whole", "sketch"])
def test_nans_do_not_take_the_place_of_numbers(tmp_path, old, new, is_refused, store):
    golden = OneGolden(tmp_path)
    if store == "sketch" and isinstance(old, list):
        old, new = np.repeat(old, 5000), np.repeat(new, 5000)
    golden.record("REGEN", old, "a", store=store)
    if is_refused:
        with pytest.raises(LostNumbersError):
            golden.record("REGEN", new, "a", store=store)
    else:
        assert golden.record("REGEN", new, "a", store=store).update is Update.REPLACE
