"""What the widths of one recording may differ by, on both sides of every limit."""

from types import SimpleNamespace

import pytest

from one_golden import KEY, OneGolden
from pytest_numgold.calibration import spread
from pytest_numgold.calibration.probed import Probed, ProbeRun
from pytest_numgold.check.capture import stage
from pytest_numgold.compare.differences import Allowance, Difference, Pattern
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import EXACT, round_up
from pytest_numgold.noise.probes import Probe


@pytest.fixture
def staged(tmp_path):
    golden = OneGolden(tmp_path)

    def staged(value, machine="a", **options):
        return stage(golden.capture(value, machine, **options), golden.staging, KEY)

    return staged


def difference(error=0.0, dtype="float64", **facts):
    facts = {"allowance": Allowance("default", 2e-11)} | facts
    return Difference("", dtype, (), magnitude=2.0, largest_error=error, **facts)


@pytest.mark.parametrize(
    ("found", "is_rounding"),
    [
        (difference(2**-25), True),
        (difference(2**-24), False),
        (difference(dtype="int64"), False),
        (difference(problem="is new"), False),
        (difference(allowance=EXACT), False),
        (difference(allowance=Allowance("exact", 0.0)), False),
    ],
)
def test_only_floats_with_a_tolerance_differ_by_rounding(found, is_rounding):
    assert spread.is_rounding(found) == is_rounding


@pytest.mark.parametrize(
    ("causes", "is_harmless"),
    [([Pattern.ORDER, Pattern.PHASES], True), ([Pattern.ORDER, None], False)],
)
def test_widths_differ_harmlessly_only_if_all_do_by_convention(staged, causes, is_harmless):
    failures = [difference(cause=cause, problem="is new") for cause in causes]
    text = str(spread.width_error(staged(1.0), failures, "Next: my advice."))
    assert ("may be harmless" in text) == is_harmless
    assert ("threading bug" in text) == ("my advice" in text) == (not is_harmless)


CALIBRATED, EARLIER = Allowance("calibration", 1e-9), Allowance("spread between widths", 1e-9)
TIGHT = Allowance("calibration", 1e-20, 1e-11, 1e-9)


@pytest.mark.parametrize(
    ("stored", "error", "beyond", "atol"),
    [
        (None, 5e-12, 0, None),
        (None, 5.1e-12, 0, round_up(20.4e-12)),
        (EARLIER, 2.4e-10, 0, None),
        (EARLIER, 2.6e-10, 0, round_up(10.4e-10)),
        (CALIBRATED, 9e-10, 0, None),
        (CALIBRATED, 2e-9, 1, round_up(8e-9)),
        (TIGHT, 1e-22, 1, 1e-9),
    ],
)
def test_four_times_the_spread_is_stored_where_it_is_needed(stored, error, beyond, atol):
    array = SimpleNamespace(dtype="float64", tolerance=stored)
    spread.widen(array, difference(error, beyond=beyond), Defaults())
    assert array.tolerance == (Allowance(spread.SOURCE, atol) if atol else stored)


def test_the_probe_runs_of_several_processes_add_up(staged):
    down, up = (ProbeRun(probe, staged(1.0)) for probe in (Probe.DOWN, Probe.UP))
    probed = Probed({"a": [down]}, ["first"])
    probed.update(Probed({"a": [up], "b": [up]}, ["second"]))
    assert probed.notes == ["first", "second"]
    assert [probed.by_name(test) for test in "abc"] == [{"x": [down, up]}, {"x": [up]}, {}]
