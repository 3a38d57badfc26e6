"""What excuses a value from having its base's bits."""

import pytest

from one_golden import OneGolden, on_two_machines
from pytest_numgold.check.baseline import excuse, is_accepted
from pytest_numgold.results import BaseVerdict, GoldenRevision

GOLDEN = GoldenRevision("reference", None, {"a": "bits"})
ACCEPTED = GoldenRevision("reference", "0a0a0a0a", {"a": "bits"})


def excuse_of(golden, old_golden, may_vary=False, is_computed=True, is_expected=True):
    facts = {"may_vary": may_vary, "is_computed": is_computed, "is_expected": is_expected}
    return excuse(golden, old_golden, **facts)


@pytest.mark.parametrize(
    ("golden", "old_golden", "facts", "verdict"),
    [
        (GOLDEN, GOLDEN, {}, None),
        (GOLDEN, GOLDEN, {"is_computed": False}, None),
        (GOLDEN, GOLDEN, {"may_vary": True}, BaseVerdict.VARIES),
        (GOLDEN, None, {"is_expected": False}, None),
        (GOLDEN, None, {"is_computed": False}, None),
        (GOLDEN, None, {"is_computed": False, "is_expected": False}, BaseVerdict.NEW),
        (ACCEPTED, None, {"is_computed": False, "is_expected": False}, BaseVerdict.NEW),
        (ACCEPTED, GOLDEN, {}, None),
        (ACCEPTED, ACCEPTED, {}, None),
        (None, GOLDEN, {}, BaseVerdict.RERECORDED),
    ],
)
def test_what_excuses_a_value(golden, old_golden, facts, verdict):
    assert excuse_of(golden, old_golden, **facts) is verdict


@pytest.mark.parametrize(
    ("recording", "verdict", "may_round"),
    [
        (("ADD", "other", "c"), None, False),
        (("REGEN", "ref", "a"), None, False),
        (("REGEN", "far", "a"), BaseVerdict.RERECORDED, True),
        # The reference stays, and only the record of one machine has moved.
        (("ACCEPT", "other", "b"), None, True),
    ],
)
def test_only_a_new_reference_excuses_a_move(tmp_path, recording, verdict, may_round):
    golden = on_two_machines(tmp_path)
    base = golden.entry.revision(None)
    golden.record(*recording)
    assert excuse_of(golden.entry.revision(None), base) is verdict
    assert is_accepted(golden.entry.revision(None), base) is may_round


@pytest.mark.parametrize("earlier", [None, "0a0a0a0a"])
def test_accepting_one_case_accepts_no_other(tmp_path, earlier):
    golden, cases = OneGolden(tmp_path), ("cpu", "a=b c")
    golden.record("REGEN", "ref", "a", "cpu")
    golden.record("ADD", "ref", "a", "a=b c", is_first=False)
    golden.entry.accepted = earlier  # as the released code marks all cases at once
    bases = [golden.entry.revision(x) for x in cases]
    golden.record("ACCEPT", "near", "a", "a=b c", is_first=False).entry.accept("a=b c", "1b1b1b1b")
    accepted = [
        is_accepted(golden.entry.revision(case), base)
        for case, base in zip(cases, bases, strict=True)
    ]
    assert accepted == [False, True]
