import numpy as np
import scipy.sparse

from pytest_numgold.divergence.samples import Sampling, first_moved_lines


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
