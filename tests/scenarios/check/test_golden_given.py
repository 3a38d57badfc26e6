import pytest

from pytest_numgold import golden_given, load_golden

IMPORTS = """
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pytest_numgold import golden_given
"""
SOURCE = """
@golden_given({examples}, x=arrays(float, 40, elements=st.floats({low}, 9)), n=st.integers(1, 5))
def test_array(x, n):
    assert isinstance(x, np.ndarray) and type(n) is int
    return x * n + knob("BUG") * (n > 1)
"""


def source(examples=6, low=1):
    return IMPORTS + SOURCE.format(examples=examples, low=low)


def inputs(project):
    return {k: v.tolist() for k, v in load_golden(project.path()).items() if "inputs" in k}


def test_inputs_are_drawn_once_and_replayed(project):
    project.write(source()).run().expect("--regen-goldens", failed=1)
    project.record("--widths", "1,3")
    stored, drawn = project.stored(), inputs(project)

    project.write(source(low=-9)).run("--widths", "1,2").expect("6 bitwise, 6 by", passed=2)
    project.record("--widths", "1,3", "--prune-goldens")
    assert project.stored() == stored

    project.run(BUG=1).expect("Input of example", "x=array([", "n=", failed=1)
    project.record(BUG=1)
    assert inputs(project) == drawn


def test_an_example_that_stops_asserting_fails(project):
    test = "@golden_given(4, n=st.integers(1, 9))\ndef test_a(n): return n < knob('TOP') or None"
    project.write(IMPORTS + test).record(TOP=10)
    project.run(TOP=2).expect("asserted nothing", "Input of example", failed=1)


def test_more_examples_keep_the_old_ones(project):
    project.write(source(examples=3)).record()
    drawn = inputs(project)
    project.write(source(examples=5, low=-9)).record()
    assert len(inputs(project)) == 10
    assert {name: inputs(project)[name] for name in drawn} == drawn


def test_other_arguments_need_a_new_recording(project):
    project.write(source()).record()
    project.write(IMPORTS + "@golden_given(2, y=st.text())\ndef test_array(y): return y")
    project.run().expect("holds inputs for n, x", failed=1)
    project.paste(project.run("--regen-goldens"))  # it deletes the examples that are left over
    project.record()
    project.run().expect(passed=1)


def test_with_fixtures_parameters_methods_async_and_xdist(project):
    project.write(
        IMPORTS
        + """
@pytest.fixture
def scale():
    return 2

class TestIt:
    @pytest.mark.parametrize("power", [1, 2])
    @golden_given(examples=3, xs=st.lists(st.floats(-9, 9)))
    def test_method(self, xs, scale, power):
        xs.append(1.0)
        assert_golden(xs)
        assert_golden(scale * sum(xs) ** power, "total")

@pytest.mark.asyncio
@golden_given(examples=3, pair=st.tuples(st.booleans(), st.binary()))
async def test_async(pair):
    return pair
"""
    )
    flags = (
        "--widths",
        "1,3",
        "-p",
        "asyncio",
        "-o",
        "asyncio_default_fixture_loop_scope=function",
    )
    project.record(*flags, "-p", "xdist", "-n", "2").expect(passed=6)
    project.run(*flags, fresh=True).expect("30 checks: 30 bitwise", passed=6)


@pytest.mark.parametrize(
    ("test", "words"),
    [
        ("@golden_given(x=st.uuids())\ndef test_a(x): return 1", "can't store the input ['x']"),
        ("@golden_given(x=st.none())\ndef test_a(x): pass", "must call assert_golden or return"),
    ],
)
def test_refusals(project, test, words):
    project.write(IMPORTS + test).run("--regen-goldens").expect(words, failed=1)
    assert not project.goldens.exists()


def test_bad_arguments():
    with pytest.raises(ValueError, match="positive whole number"):
        golden_given(0, x=None)
    with pytest.raises(TypeError, match="has no argument y"):
        golden_given(y=None)(lambda x: x)
