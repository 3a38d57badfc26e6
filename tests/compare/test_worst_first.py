"""What a failure leads with, and the advice that it gives."""

import re

import numpy as np
import pandas as pd
import pytest
import torch

from one_golden import OneGolden
from pytest_numgold import assert_agrees, assert_batch_invariant, trace, up_to
from pytest_numgold.compare.diagnosis.picture import spatial_axes
from pytest_numgold.errors import GoldenWarning
from pytest_numgold.report.charts import charts_of
from pytest_numgold.report.failure import failure_text
from pytest_numgold.values.leaf import Leaf
from support import failures, normal

X = np.linspace(1, 2, 50)


@pytest.fixture
def said(tmp_path):
    """The failure on another machine. Any argument that it offers must make the value pass."""

    def check(recorded, value, machine="b", **options):
        golden = OneGolden(tmp_path)
        golden.record("REGEN", recorded, "a", **options)
        result = golden.check(value, machine, **options)
        assert not result.passed
        text = failure_text(result)
        if advice := re.search(r"to accept that, pass (.*?)(?: \((.*)\))?$", text, re.M):
            offered = eval(f"dict({advice[1]})", {"up_to": up_to})
            if advice[2] == "keep the other keys":
                offered["compare"] |= options["compare"]
            elif advice[2]:
                del options[advice[2].removeprefix("in place of ")]
            assert golden.check(value, machine, **options | offered).passed
        return text

    return check


def test_one_wrong_array_among_rounding(said):
    grads = {f"layer{n}": np.nextafter(X, 3) for n in range(30)}
    grads["layer25"] = -X
    text = said(dict.fromkeys(grads, X), grads, "a")
    assert re.search(r"layer\d+", text)[0] == "layer25" and "sign flip" in text
    assert "compare=" not in text  # which wouldn't pass a bitwise check


@pytest.mark.parametrize("form", [list, lambda curve: dict(enumerate(curve))])
def test_a_curve_names_the_first_step_that_moved(said, form):
    curve = 10 / np.arange(1, 121)
    assert "[37]" in said(form(curve), form(curve + np.maximum(np.arange(120) - 36, 0) / 1000))


def test_long_strings_and_times_show_what_differs(said):
    text = said("x" * 500 + "energy -1.25", "x" * 500 + "energy -1.75")
    assert "-1.25" in text and "-1.75" in text
    time = np.array(["2021-03-04T05:06:07.250"], "M8[ns]")
    assert "07.249999936" in said(time, time - np.timedelta64(64, "ns"))


def test_ulps_are_those_of_the_type_that_computed_it(said):
    loss = np.float32(0.1234567)
    assert "1 ulp of float32" in said(float(loss), float(np.nextafter(loss, np.float32(1))))


def test_a_sketch_shows_no_numbers_of_its_own(said):
    text = said(normal(5000), normal(5000) * 2, store="sketch")
    assert "names no element" in text and "got " not in text


ORDER = np.random.default_rng(1).permutation(50)
TABLE = pd.DataFrame({"id": np.arange(50), "x": X}, index=[f"r{n}" for n in range(50)])
PRINTED = np.array([float(f"{x:.5e}") for x in np.exp(4 * X)])
CLASSES = np.random.default_rng(0).integers(0, 21, (32, 32), "u1")
VECTORS = normal(4, 4, dtype=float)
AUDIO = (np.sin(np.arange(3000) / 20) * 26000).astype("i2")


@pytest.mark.parametrize(
    ("recorded", "value", "words"),
    [
        (TABLE, TABLE.iloc[ORDER], "pass compare=up_to.order(axis=0)"),
        (
            {"a": X, "b": X},
            {"a": -X, "b": -X},
            'pass compare={"a": up_to.sign(), "b": up_to.sign()}',
        ),
        (VECTORS, VECTORS * [1, -1, 1, 1], "up_to.sign(axis=0)"),
        (PRINTED, np.append(PRINTED[:-1], 2980.97), "last printed digit"),
    ],
)
def test_advice_that_works(said, recorded, value, words):
    text = said(recorded, value)
    assert words in text and "to accept that" in text and "corruption" not in text


@pytest.mark.parametrize(
    ("recorded", "value"),
    [
        ({"points": X, "u": X**2}, {"points": X[ORDER], "u": X[ORDER] ** 2}),
        ({"points": X, "u": X**2}, {"points": X, "u": X[::-1] ** 2}),
        ({"a": X, "b": X}, {"a": -X, "b": X**2}),
        (X, X + 4e-9),
        (CLASSES, np.where(CLASSES == 7, 8, CLASSES).astype("u1")),
        (normal(16, 16), normal(16, 16).T),
        (np.c_[X, X**2], np.c_[X[ORDER], X**2]),
        (np.array([1e-3, 2e-3, 500]), np.array([0, 2e-3, 500])),
    ],
    ids=["mesh", "field", "another error", "bias", "classes", "transposed", "points", "constants"],
)
def test_no_advice_that_fails_or_would_pass_a_gross_error(said, recorded, value):
    assert "to accept that" not in said(recorded, value)


def test_samples_that_are_one_level_off_are_told_of_atol(said):
    text = said(AUDIO, AUDIO ^ (np.arange(3000) == 7).astype("i2"))
    assert "atol=" in text and "corruption" not in text
    assert "atol=" not in said(AUDIO, AUDIO // 2)


def test_advice_says_what_becomes_of_the_present_arguments(said):
    assert "in place of tol" in said(PRINTED, np.append(PRINTED[:-1], 2980.97), tol=1e-9)
    text = said({"u": X, "v": X}, {"u": -X, "v": -X}, compare={"u": up_to.sign()})
    assert "keep the other keys" in text


def steps(names, wrong=None, noise=0.0):
    """The layers a to d are also called w to z."""
    x = X * (1 + noise)
    with trace() as points:
        for name in names:
            if name != "same":
                x = np.sin((3 + "abcdefwxyz".index(name) % 6) * x) + 1e-3 * (name == wrong)
            points.add(name, x)
    return points


def test_a_trace_leads_with_the_first_point_beyond_rounding(said):
    text = said(steps("abcdef"), steps("abcdef", "d", 2e-16), "a")
    assert "The first point that diverges is d:" in text and "3 earlier points" in text


def test_an_added_layer_takes_no_blame_but_fails_a_golden(said):
    more = ["a", "same", *"bcd"]
    assert "diverges is c:" in said(steps("abcd"), steps(more, "c"))
    assert "b is gone, and the next" in said(steps("abcd"), steps("acd"))
    assert "same is new" in said(steps("abcd"), steps(more))
    assert "has another name" in said(steps("abcd"), steps("wxyz"))
    assert_agrees(steps(more), steps("abcd"))


def test_two_implementations_with_other_names():
    assert_agrees(steps("wxyz", noise=2e-16), steps("abcd"))
    with pytest.raises(AssertionError, match=r"diverges is y:\n.*\n +paired with c "):
        assert_agrees(steps("wxyz", "y"), steps("abcd"))
    with pytest.raises(AssertionError, match="d is gone"):
        assert_agrees(steps("wxy"), steps("abcd"))
    fused = steps("wxyz")
    del fused.points["x"]
    with pytest.warns(GoldenWarning, match="weren't compared: b"):
        assert_agrees(fused, steps("abcd"))


def test_a_batch_bug_is_not_blamed_on_an_earlier_ulp():
    def centred(x):
        x = x * (1 + 2**-23 * (len(x) > 1))
        return x - x.mean(0)

    with pytest.raises(AssertionError, match=r"aten\.mean"):
        assert_batch_invariant(centred, torch.from_numpy(normal(8, 64)))


@pytest.mark.parametrize(
    ("shape", "plane"), [((96, 128, 3), [0, 1]), ((2, 3, 32, 32), [2, 3]), ((1, 50, 1), [1])]
)
def test_the_spatial_axes(shape, plane):
    assert spatial_axes(Leaf(np.zeros(shape), "float64")) == plane


def test_a_picture_shows_the_worst_plane_by_its_names():
    xr = pytest.importorskip("xarray")
    field = xr.DataArray(np.ones((8, 16, 12)), dims=["lat", "lon", "time"])
    wrong = field.copy()
    wrong[2:4, 5:7, 9] = 2
    [found] = failures(wrong, field, pictures=True)
    assert found.picture.beyond == [(2, 5), (2, 6), (3, 5), (3, 6)]
    chart = charts_of(found)[0]
    assert "time = 9" in chart.caption and chart.x_title == "lon across, lat down"


def test_each_bar_is_coloured_by_its_own_allowance():
    x = np.array([1e6, 1e6, 1.0, 1.0])
    [found] = failures(x + np.array([1e5, 1, 1e-2, 0]), x, rule={"rtol": 1e-3}, pictures=True)
    chart = charts_of(found)[0]
    assert [x.kind for x in chart.bars] == [
        "beyond",
        "within",
        "beyond",
        "within",
    ] and not chart.limit


def layers(*errors):
    with trace() as points:
        for number, error in enumerate(errors):
            points.add(f"layer{number}", (X * (1 + error)).astype(np.float32))
    return points


@pytest.mark.parametrize("machine", ["a", "b"], ids=["bitwise", "tolerance"])
@pytest.mark.parametrize(
    ("errors", "blamed"),
    [
        ((0, 1e-7, 2e-7, 4e-6, 5e-6, 1e-3), 3),
        ((0, 0, 4e-6, 1e-3), 2),
        ((2e-7, 5e-7, 1.2e-6, 3e-6, 1e-3), 4),
        ((1e-7, 1e-3, 0.1), 1),
    ],
)
def test_a_trace_blames_the_point_where_its_error_jumps(said, errors, blamed, machine):
    text = said(layers(*[0] * len(errors)), layers(*errors), machine)
    assert f"diverges is layer{blamed}:" in text
    assert ("still within tolerance" in text) == (errors[blamed] < 1e-5)


def test_a_jump_within_tolerance_fails_nothing():
    assert_agrees(layers(0, 4e-6, 5e-6), layers(0, 0, 0))
    with pytest.raises(AssertionError, match="diverges is layer1:"):
        assert_agrees(layers(0, 4e-6, 1e-3), layers(0, 0, 0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [32768, 32767, 255])
def test_scaled_samples_that_are_one_level_off_are_no_corruption(said, scale, dtype):
    levels = np.round(np.sin(np.arange(4000) / 7) * 0.9 * scale / 2) * 2
    moved = levels.copy()
    moved[[5, 700, 3000]] += 1
    text = said(levels.astype(dtype) / scale, moved.astype(dtype) / scale)
    assert f"integers over {scale:,}" in text and "pass atol=" in text
    moved[700] += 4
    assert "one level off" not in said(levels.astype(dtype) / scale, moved.astype(dtype) / scale)


@pytest.mark.parametrize("axis", [0, 2])
def test_the_map_of_a_colour_image_shows_every_channel(axis):
    image = np.ones((3, 32, 32))
    moved = image.copy()
    moved[0, 1, 1] += 0.5
    moved[2, 16:, 16:] += 0.1
    [found] = failures(np.moveaxis(moved, 0, axis), np.moveaxis(image, 0, axis), pictures=True)
    assert len(found.picture.beyond) == 1 + 16 * 16
    assert f"the largest along axis {axis}" in charts_of(found)[0].caption
