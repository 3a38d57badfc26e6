"""What a calibration stores, says and refuses, from made-up runs on both sides of every limit."""

from types import SimpleNamespace

import numpy as np
import pytest

from one_golden import KEY, OneGolden
from pytest_numgold import up_to
from pytest_numgold.calibration import spread
from pytest_numgold.calibration.probed import ProbeRun
from pytest_numgold.calibration.tolerances import calibrate, computed_in
from pytest_numgold.check.capture import stage
from pytest_numgold.compare.differences import Allowance
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import round_up
from pytest_numgold.errors import GoldenError
from pytest_numgold.moved import Unreached
from pytest_numgold.noise import tolerance
from pytest_numgold.noise.probes import Probe
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.names import manifest_path
from pytest_numgold.values.leaf import BLOCK_SIZE, Exact, Leaf, Outline

TOL, UNIT = 1e-11, 2.0**-32
BELOW, ABOVE = 0.99, 1.01
X = np.linspace(1, 2, 100)
SIGNS = np.resize([1, -1], 100)
SINGLES = X.astype("f4").astype("f8")
UNEVEN = np.r_[X[1:], 1e-6]
DEFAULTS = Defaults()
BUG, UNSEEDED = "likely threading bug", "unseeded generator"


@pytest.fixture
def calibrated(tmp_path):
    """Calibrate `runs`, a value or one for each width, with a list of values for each probe."""
    golden = OneGolden(tmp_path)

    def calibrated(
        *runs, widths=(1, 8), options=(), stored=None, defaults=DEFAULTS, missed=(), **probes
    ):
        def staged(value, width, is_rerun=True):
            capture = golden.capture(value, "a", **dict(options))
            capture.environment["numpy.threads"] = width
            return stage(capture, golden.staging, KEY, is_rerun=is_rerun)

        entry = staged(probes.pop("reference", runs[0]), 1, is_rerun=False).entry
        own = list(map(staged, runs, widths))
        probed = [
            ProbeRun(
                Probe[name.upper()],
                staged(value, widths[0] if name == "repeat" else 1),
                frozenset({Unreached.GPU} if name in missed else ()),
            )
            for name, values in probes.items()
            for value in values
        ]
        entry.arrays[0].tolerance = stored
        target = Golden(entry, golden.folder, manifest_path(KEY))
        try:
            notes = " ".join(note.text for note in calibrate(target, own, probed, defaults))
        except GoldenError as error:
            notes = str(error)
        return SimpleNamespace(notes=notes, allowance=entry.arrays[0].tolerance)

    return calibrated


def pair(value, move=0):
    """Return directed runs that move a value so far, and whose mean is the value."""
    return {"down": [value - move], "up": [value + move]}


def noisy(value, move):
    """Return two random runs. With 81 elements or more, they allow four times their move."""
    return {"random": [value - move, value + move]}


def around(limit, decide):
    return bool(decide(limit * BELOW)), bool(decide(limit * ABOVE))


@pytest.mark.parametrize(
    ("counts", "notes"),
    [
        ({"portable": 1}, "not calibrated: too few probes ran"),
        ({"random": 1}, "not calibrated: too few probes ran"),
        ({"random": 2}, ""),
        ({"random": 3}, ""),
        ({"up": 1}, "measured with one direction of rounding, which overstates the noise"),
        ({"down": 1, "up": 1}, ""),
    ],
)
def test_it_takes_one_direction_or_two_random_runs(calibrated, counts, notes):
    found = calibrated(X, **{name: [X] * count for name, count in counts.items()})
    assert (found.notes, found.allowance) == (notes, None)


def test_widths_of_other_shapes_are_left_to_the_check_of_the_spread(calibrated):
    for runs in ((X, X[1:]), (X[1:], X)):
        assert not calibrated(*runs, **pair(X)).notes


@pytest.mark.parametrize(
    ("reshaped", "words"),
    [
        (["down"], "x sits on a threshold"),
        (["up"], "x sits on a threshold"),
        (["down", "up"], "changes the shape"),
        (["portable"], "changes the shape"),
        (["sample"], "x widened"),
        (["up", "sample"], "x sits on a threshold"),
    ],
)
@pytest.mark.parametrize("length", [99, 101])
def test_another_shape_is_ignored_in_one_direction_or_a_sample(calibrated, reshaped, words, length):
    probes = pair(X, UNIT) | {name: [np.ones(length)] for name in reshaped}
    found = calibrated(X, **probes, **noisy(X, UNIT))
    assert words in found.notes
    assert (found.allowance is None) == (words == "changes the shape")


@pytest.mark.parametrize("other", [{"b": X}, {"a": X.astype("f4")}])
def test_a_key_or_a_dtype_that_the_probes_change_is_unsteady(calibrated, other):
    assert "shape or dtype of x['a']" in calibrated({"a": X}, down=[other], up=[other]).notes


@pytest.mark.parametrize(
    ("source", "stays"), [("calibration", False), (spread.SOURCE, True), ("a hand", True)]
)
def test_only_an_earlier_calibration_is_forgotten(calibrated, source, stays):
    stored = Allowance(source.encode().decode(), 1.0)
    assert calibrated(X, stored=stored, **pair(X)).allowance == (stored if stays else None)


@pytest.mark.parametrize(("value", "other"), [(True, False), ("a", "b"), (np.nan, 1.0)])
def test_only_finite_numbers_are_calibrated(calibrated, value, other):
    found = calibrated(value, down=[other], up=[other])
    assert (found.notes, found.allowance) == ("", None)


@pytest.mark.parametrize("probe", ["down", "up", "random", "portable"])
def test_integers_are_advised_twice_their_farthest_move_from_the_first_run(calibrated, probe):
    probes = pair(700) | {probe: [703]}
    assert calibrated(700, 690, **probes).notes.endswith("pass atol=6")
    assert not calibrated(700, options={"atol": 1}, **probes).notes
    assert not calibrated(700, 690, **pair(700)).notes


def test_integers_may_vary_only_by_what_their_test_allows(calibrated):
    assert UNSEEDED in calibrated(7, repeat=[8], **pair(7)).notes
    assert not calibrated(7, repeat=[7], **pair(7)).notes
    assert not calibrated(7, repeat=[8], options={"atol": 1}, **pair(7)).notes


def test_a_run_may_not_vary_by_a_twentieth_however_noisy_it_is(calibrated):
    def is_refused(gap, size=4.0):
        runs = noisy(X * size, size)
        return UNSEEDED in calibrated(X * size, repeat=[(X + gap) * size], **runs).notes

    assert around(0.1, is_refused) == (False, True)
    assert not is_refused(1, size=1e-12)


def test_a_repeat_is_held_to_the_run_of_its_own_width(calibrated):
    assert "varies" not in calibrated(X, X + UNIT, repeat=[X], **noisy(X, UNIT)).notes
    found = calibrated(X, X, widths=(8, 1), repeat=[X + UNIT], **noisy(X, UNIT))
    assert "x varies from run to run at width 8, by 2.3e-10" in found.notes
    assert "likewise" not in found.notes


@pytest.mark.parametrize(
    ("where", "words"), [("width", BUG), ("repeat", UNSEEDED), ("portable", BUG)]
)
def test_runs_may_differ_by_twice_what_the_noise_allows(calibrated, where, words):
    def outcome(gap, **options):
        other = X + gap * SIGNS
        if where == "width":
            return calibrated(X, other, options=options, **noisy(X, UNIT))
        probes = noisy(other if where == "portable" else X, UNIT) | {where: [other]}
        return calibrated(X, widths=(8,), options=options, **probes)

    assert outcome(8 * UNIT).allowance.atol == round_up(32 * UNIT)
    assert words in outcome(8.1 * UNIT).notes
    covered = outcome(8.1 * UNIT, tol=1e-6)
    assert "its runs differ by more than rounding" in covered.notes and not covered.allowance


def test_other_kernels_are_no_other_width_where_a_serial_run_exists(calibrated):
    found = calibrated(X, portable=[X + 1e-6], **noisy(X + 1e-6, UNIT))
    assert found.notes == "x not calibrated: its runs differ by more than rounding"


def test_the_probes_are_held_to_the_serial_run_and_the_widths_to_the_first(calibrated):
    serial = X + UNIT
    found = calibrated(X, serial, X - UNIT, widths=(8, 1, 2), **noisy(serial, UNIT))
    assert found.allowance.atol == round_up(4 * UNIT)
    found = calibrated(X, X, X + 1e-6, widths=(1, 2, 8), **noisy(X, UNIT))
    assert "At width 8" in found.notes


@pytest.mark.parametrize(
    ("value", "missed", "is_measured", "atol"),
    [
        (X, (), True, None),
        (SINGLES, (), True, None),
        (X, ("down", "up", "portable"), False, None),
        (X, ("down", "up"), False, None),
        (X, ("down", "portable"), True, None),
        (SINGLES, ("down", "up"), False, round_up(2e-5)),
        (X.astype("f4"), ("down", "up"), False, None),
        (X.astype("f2"), (), False, None),
        (UNEVEN, (), True, round_up(TOL * 1e-6)),
    ],
)
def test_an_unmoved_array_is_exact_only_if_other_rounding_reached_it(
    calibrated, value, missed, is_measured, atol
):
    found = calibrated(value, missed=missed, portable=[value], **pair(value))
    assert ("no probe moved it" not in found.notes) == is_measured
    assert (found.allowance and found.allowance.atol) == atol


def test_small_elements_keep_the_floor_of_the_project(calibrated):
    found = calibrated(UNEVEN, defaults=Defaults(floor=0.01), **pair(UNEVEN)).allowance
    assert (found.atol, found.rtol) == (TOL * 0.01, TOL)


@pytest.mark.parametrize("move", [0, 2.0**-50])
def test_nothing_is_tightened_so_far_that_the_first_run_fails(calibrated, move):
    def stored(gap):
        value = np.r_[X[1:], 1e-10]
        return calibrated(value, reference=value + gap, **noisy(value, value * move)).allowance

    assert stored(0).cap == round_up(2 * TOL)
    assert stored(1e-13) == Allowance("calibration", round_up((2 + 1e-13) * TOL))


def test_a_tiny_result_is_zero_once_its_allowance_is_a_tenth_of_it(calibrated):
    def stored(size):
        value = X / 2 * size
        return calibrated(value, **noisy(value, 1e-13)).allowance

    assert around(10 * round_up(4e-13), lambda x: stored(x).near_zero) == (True, False)
    assert not calibrated(X, **noisy(X, 0.1)).allowance.near_zero


def in_one_row(move):
    value = X.reshape(10, 10)
    return value, noisy(value, np.r_[move, [0] * 9][:, None])


def test_a_region_takes_a_hundredfold_gain_and_an_array_that_fits_memory(calibrated, monkeypatch):
    def region(move):
        value, runs = in_one_row(move)
        return calibrated(value, **runs).allowance.region

    assert region(1e-9) == ((0,), None) and region(1e-10) is None
    monkeypatch.setattr(tolerance, "MOST_ELEMENTS", 100)
    assert region(1e-9)
    monkeypatch.setattr(tolerance, "MOST_ELEMENTS", 99)
    assert not region(1e-9)


def with_samples(value, move):
    return pair(value, move) | {"sample": [value + move * x / 4 for x in (-3, -2, -1, 1, 2, 3)]}


@pytest.mark.parametrize(
    ("move", "options", "words"),
    [
        (1e-8, {}, "x widened"),
        (1e-2, {}, "From 6 more samples"),
        (1e-2, {"tol": 1}, "keeps the tolerance"),
        (1, {}, "as large as its values"),
    ],
)
def test_samples_set_the_allowance_of_a_chaotic_result(calibrated, move, options, words):
    assert words in calibrated(1.1, options=options, **with_samples(1.1, move)).notes


def test_samples_count_although_the_probes_alone_show_no_noise(calibrated):
    found = calibrated(1.1, **with_samples(1.1, 1e-2) | pair(1.1, 1e-15))
    assert found.allowance.atol > 1e-2 and found.allowance.cap is None


GROWING = np.geomspace(1e-14, 1e-2, 100)


@pytest.mark.parametrize("probes", [noisy, with_samples])
def test_a_growing_allowance_is_neither_a_zero_nor_a_statistic(calibrated, probes):
    found = calibrated(X, **probes(X, GROWING))
    assert "grows along axis 0" in found.notes
    found = calibrated(X * 1e-9, **probes(X * 1e-9, GROWING * 1e-8))
    assert found.allowance.growth and not found.allowance.near_zero


@pytest.mark.parametrize("widths", [(1, 8), (8, 1), (8, 2)])
def test_an_early_step_may_differ_by_sixteen_times_its_allowance(calibrated, widths):
    def is_refused(gap):
        runs = X, X + np.r_[gap, [0] * 99]
        serial = runs[widths[1] == 1]
        return BUG in calibrated(*runs, widths=widths, **noisy(serial, GROWING)).notes

    assert around(16 * round_up(2 * TOL), is_refused) == (False, True)


def test_half_of_the_digits_are_those_of_the_coarsest_array(calibrated):
    def notes(other):
        runs = [{"a": X + move, "b": other} for move in (0, -1e-4, 1e-4)]
        return calibrated(runs[0], random=runs[1:]).notes

    assert "under half of its digits" in notes(X)
    assert "under half of its digits" not in notes(X.astype("f2"))


MATRIX = X.reshape(10, 10) ** 2
FLIPPED = MATRIX * np.r_[-1, [1] * 9]


@pytest.mark.parametrize(
    ("probe", "compare", "is_advised"),
    [
        ("down", None, True),
        ("up", None, True),
        ("sample", None, False),
        ("up", up_to.sign(axis=0), False),
        ("up", up_to.sign(), True),
    ],
)
def test_a_flip_is_advised_a_rule_unless_its_test_has_it(calibrated, probe, compare, is_advised):
    probes = pair(MATRIX) | {probe: [FLIPPED]}
    notes = calibrated(MATRIX, options={"compare": compare}, **probes).notes
    assert ("compare=up_to.sign(axis=0)" in notes) == is_advised and "threshold" not in notes


def test_a_flip_counts_from_a_hundredth_of_the_magnitude(calibrated):
    def is_advised(move):
        value = np.array([[4, move / 2], [3, move / 4]])
        return "up_to.sign" in calibrated(value, down=[value], up=[value * [1, -1]]).notes

    assert around(0.04, is_advised) == (False, True)


@pytest.mark.parametrize(
    ("flipped", "wrong", "is_advised"),
    [(1, 1, True), (0, 1, False), (5, 40, True), (5, 41, False)],
)
@pytest.mark.parametrize("count", [1, 2])
def test_a_rule_for_signs_must_save_a_vector_and_most_elements(
    calibrated, flipped, wrong, is_advised, count
):
    moved = MATRIX + (100 - wrong <= np.arange(100).reshape(10, 10).T) / 3
    moved[:, :flipped] *= -1
    notes = calibrated(MATRIX, down=[moved] * count, up=[MATRIX] * count).notes
    assert ("up_to.sign(axis=0)" in notes) == (is_advised or (count == 2 and wrong == 41))


def test_only_the_first_block_of_a_whole_float64_array_tells_its_precision():
    def dtype_of(array, **facts):
        return computed_in([Leaf(array, array.dtype.name, **facts)], is_reached=False)

    assert dtype_of(np.r_[np.resize(SINGLES, BLOCK_SIZE), X]) == "float32"
    assert dtype_of(SINGLES, sketch_of=Outline((999,))) == "float64"
    assert dtype_of(SINGLES.astype(complex)) == "complex128"
    assert dtype_of(X.astype("f2").astype("f8")) == "float64"


def test_only_the_first_block_of_a_run_need_repeat_for_an_exact_result():
    run = Leaf(np.r_[np.resize(SINGLES, BLOCK_SIZE), X], "float64")
    assert computed_in([run, run], is_reached=True) == "float64"


def test_integers_are_measured_from_the_first_run_and_not_from_each_other(calibrated):
    assert calibrated(700, **pair(700, 3)).notes.endswith("pass atol=6")


def test_the_first_run_alone_must_pass_a_tightened_allowance(calibrated):
    value = np.r_[X[1:], 1e-10]
    assert calibrated(value, **pair(value), sample=[value + 1e-13]).allowance.cap


def test_labels_that_only_swap_their_numbers_are_advised_a_rule(calibrated):
    labels = np.arange(10) % 2
    assert "up_to.labels()" in calibrated(labels, down=[labels], up=[1 - labels]).notes


def test_the_noise_of_a_structure_is_not_measured(calibrated):
    down, up = Exact(X - UNIT), Exact(X + UNIT)
    found = calibrated(Exact(X), down=[down], up=[up])
    assert (found.notes, found.allowance) == ("", None)
