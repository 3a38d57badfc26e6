import numpy as np
import pytest
import scipy.sparse

from pytest_numgold.divergence.steps import FirstDifference, Sampling, first_moved_lines, sample_of
from pytest_numgold.values.walk import flatten


def solve(order, noise, error):
    values, columns = np.array([1.0, 2.0])[order], np.array([0, 1])[order]
    return lambda: steps(lambda: scipy.sparse.csr_array((values, columns, [0, 2])), noise, error)


def steps(build, noise, error):
    matrix = build()
    rounded = matrix @ np.ones(2) + noise
    return rounded + error


def test_the_first_line_that_moves_and_the_first_beyond_rounding():
    runs = []
    for run in (solve([0, 1], 0, 0), solve([1, 0], 1e-15, 1e-6)):
        with Sampling() as samples:
            run()
        runs.append(samples)
    lines = [x.number - steps.__code__.co_firstlineno for x in first_moved_lines(*runs)]
    assert lines == [2, 3]


class Model:
    def __init__(self):
        self.matrix = scipy.sparse.eye_array(2)

    def run(self, x):
        called = np.asarray(self.matrix.dot(x))
        own = steps(lambda: self.matrix, 0, 0)
        operands = self.matrix @ [1.0, 2.0]
        plain = 1.0 / 3
        return called, own, operands, plain


def test_a_line_gets_the_libraries_that_it_calls_or_else_those_of_its_operands():
    model = Model()
    with Sampling() as samples:
        model.run(np.ones(2))
    first = Model.run.__code__.co_firstlineno
    found = {line.number - first: names for line, names in samples.libraries.items()}
    assert found[1] == ["numpy", "scipy"]
    assert sorted(found[3]) == ["numpy", "scipy"]
    assert found[4] == []
    assert {"numpy", "scipy"} <= samples.modules


WAVE = np.sin(np.arange(5000.0))


@pytest.mark.parametrize(
    ("old", "new", "places"),
    [
        (WAVE, WAVE, (None, None)),
        (WAVE, np.nextafter(WAVE, 2), ("here", None)),
        (WAVE, WAVE.astype("f4"), ("here", None)),
        (WAVE, WAVE + 1e-9 * (np.arange(5000) == 1234), ("here", "here")),
        (WAVE + 0j, WAVE + 1e-9j, ("here", "here")),
        (WAVE[:9], WAVE[:8], ("here", "here")),
        (np.arange(9), np.arange(9) + 1, ("here", "here")),
    ],
    ids=["same", "one ulp", "coarser", "one element", "imaginary", "shorter", "integers"],
)
def test_samples_tell_other_bits_from_more_than_rounding(old, new, places):
    search = FirstDifference()
    search.compare(sample_of(flatten(old)[""]), sample_of(flatten(new)[""]), "here")
    assert (search.in_bits, search.beyond_rounding) == places
