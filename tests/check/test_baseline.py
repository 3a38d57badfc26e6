"""What the runs of a base say of a value."""

import pytest

from one_golden import OneGolden, on_two_machines
from pytest_numgold.check.baseline import BaseValue, is_settled, verdict_of
from pytest_numgold.results import BaseVerdict, GoldenRevision

GOLDEN = GoldenRevision("reference", None, {"a": "bits"})


def base_run(letter):
    """A letter stands for its bits, ~ for bits that vary, ! for a failure and - for no value."""
    digests = {"!": None, "-": None, "~": {}}.get(letter, {"": letter})
    return BaseValue(digests=digests, golden=GOLDEN, problem="it failed" if letter == "!" else None)


@pytest.mark.parametrize(
    ("runs", "verdict", "settled"),
    [
        ("x", BaseVerdict.SAME, True),
        ("y", BaseVerdict.MOVED, False),
        ("yy", BaseVerdict.MOVED, True),
        ("y!", BaseVerdict.MOVED, True),
        ("yx", BaseVerdict.SAME, True),
        ("yz", BaseVerdict.UNREPEATABLE, False),
        ("yzz", BaseVerdict.MOVED, True),
        ("yzw", BaseVerdict.UNREPEATABLE, True),
        ("!", BaseVerdict.CANT_RUN, False),
        ("!!", BaseVerdict.CANT_RUN, True),
        ("!x", BaseVerdict.SAME, True),
        ("!y", BaseVerdict.MOVED, False),
        ("-", BaseVerdict.NEW, True),
        ("~", BaseVerdict.VARIES, True),
    ],
)
def test_runs_of_the_base_against_the_bits_x(runs, verdict, settled):
    runs = list(map(base_run, runs))
    assert verdict_of({"": "x"}, GOLDEN, runs) is verdict
    assert is_settled(verdict, runs) == settled


@pytest.mark.parametrize(
    ("recording", "verdict"),
    [
        (("ADD", "other", "c"), BaseVerdict.MOVED),
        (("REGEN", "ref", "a"), BaseVerdict.MOVED),
        (("REGEN", "far", "a"), BaseVerdict.RERECORDED),
        # The reference stays, and only the record of one machine has moved.
        (("ACCEPT", "other", "b"), BaseVerdict.RERECORDED),
    ],
)
def test_only_a_recording_that_changed_bits_excuses_a_move(tmp_path, recording, verdict):
    golden = on_two_machines(tmp_path)
    base = BaseValue(digests={"": "y"}, golden=golden.entry.revision(None))
    golden.record(*recording)
    assert verdict_of({"": "x"}, golden.entry.revision(None), [base]) is verdict


@pytest.mark.parametrize("earlier", [None, "0a0a0a0a"])
def test_accepting_one_case_excuses_no_other(tmp_path, earlier):
    golden, cases = OneGolden(tmp_path), ("cpu", "a=b c")
    golden.record("REGEN", "ref", "a", "cpu")
    golden.record("ADD", "ref", "a", "a=b c", is_first=False)
    golden.entry.accepted = earlier  # as the released code marks all cases at once
    bases = [BaseValue(digests={"": "y"}, golden=golden.entry.revision(x)) for x in cases]
    golden.record("ACCEPT", "near", "a", "a=b c", is_first=False).entry.accept("a=b c", "1b1b1b1b")
    verdicts = [
        verdict_of({"": "x"}, golden.entry.revision(case), [base])
        for case, base in zip(cases, bases, strict=True)
    ]
    assert verdicts == [BaseVerdict.MOVED, BaseVerdict.ACCEPTED]
