"""Which probes run, and how each of them is set up."""

import pytest

from pytest_numgold.moved import Unreached
from pytest_numgold.noise import probes
from pytest_numgold.noise.probes import DIRECTED, Probe, Trial, setup_of, trials_for
from pytest_numgold.runtime.rounding import can_direct_rounding

pytestmark = pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround")


@pytest.mark.parametrize(
    ("trial", "is_serial", "is_inherited", "unreached"),
    [
        (Trial(), False, True, " ".join(Unreached.__members__)),
        (Trial(Probe.REPEAT), False, True, " ".join(Unreached.__members__)),
        (Trial(Probe.PORTABLE), True, True, "PROGRAMS GPU IMPORTS"),
        (Trial(Probe.FLOAT64), False, True, ""),
        (Trial(Probe.FLOAT64, shared=frozenset("a")), False, False, ""),
        (Trial(Probe.RANDOM), True, False, "PROGRAMS XLA IMPORTS"),
        (Trial(Probe.OPERATOR_SAMPLE), True, False, "PROGRAMS XLA IMPORTS"),
        (Trial(Probe.SAMPLE), True, True, "PROGRAMS XLA GPU IMPORTS"),
        (Trial(Probe.DOWN), True, True, "PROGRAMS XLA GPU"),
        (Trial(Probe.UP, 1), True, True, "PROGRAMS XLA GPU IMPORTS"),
    ],
)
def test_what_each_probe_reaches(trial, is_serial, is_inherited, unreached):
    setup = setup_of(trial)
    assert (setup.is_serial, setup.is_inherited) == (is_serial, is_inherited)
    assert {each.name for each in setup.unreached} == set(unreached.split())


def test_each_directed_run_nudges_functions_from_a_seed_of_its_own():
    trials = [Trial(probe, number) for number in range(4) for probe in DIRECTED]
    assert [setup_of(trial).in_tests[0].seed for trial in trials] == list(range(8))


@pytest.mark.parametrize(
    ("probe", "first"), [(Probe.RANDOM, 0), (Probe.SAMPLE, 100), (Probe.OPERATOR_SAMPLE, 100)]
)
def test_samples_draw_from_other_seeds_than_the_probes(probe, first):
    seeds = [setup_of(Trial(probe, number)).in_tests[0].seed for number in range(6)]
    assert seeds == list(range(first, first + 6))


@pytest.mark.parametrize("probe", DIRECTED)
def test_the_runs_of_a_pair_round_in_opposite_directions(probe):
    first, later = setup_of(Trial(probe)), setup_of(Trial(probe, 3)).in_tests[1]
    assert first.in_tests[1].direction == first.in_process[1].direction == probe.value
    assert (later.seed, later.is_mirrored) == (3, probe is Probe.UP)


def test_only_the_later_runs_in_float64_keep_their_wide_draws():
    setups = [setup_of(Trial(Probe.FLOAT64, number)) for number in range(3)]
    assert [setup.in_process[0].keeps_wide_draws for setup in setups] == [False, True, True]


PAIR = {Trial(Probe.DOWN, 0), Trial(Probe.UP, 0)}
RANDOM = {Trial(Probe.RANDOM, 0), Trial(Probe.RANDOM, 1)}


@pytest.mark.parametrize(
    ("dtypes", "facts", "trials"),
    [
        ("float32", "mode", PAIR),
        ("float16", "mode gpu", PAIR),
        ("float32", "mode torch", PAIR),
        ("int64", "mode torch", PAIR),
        ("float32", "mode torch gpu", PAIR | RANDOM),
        ("float32 float16", "mode torch", PAIR | RANDOM),
        ("int64 float16", "mode torch", RANDOM),
        ("float32", "torch", RANDOM),
        ("float32", "", set()),
    ],
)
def test_only_the_probes_that_can_move_a_value_run(monkeypatch, dtypes, facts, trials):
    monkeypatch.setattr(probes, "can_direct_rounding", lambda: "mode" in facts)
    assert trials_for(dtypes.split(), has_torch="torch" in facts, has_gpu="gpu" in facts) == trials
