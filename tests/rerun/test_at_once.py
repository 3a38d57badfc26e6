import pytest

from pytest_numgold import results
from pytest_numgold.rerun.conditions import Conditions, children_at_once
from pytest_numgold.rerun.reruns import _groups


@pytest.mark.parametrize(
    ("has_gpu", "after_earlier_tests", "expected"),
    [(False, False, 6), (True, False, 1), (False, True, 1)],
)
def test_children_take_turns_on_a_gpu_and_as_a_last_resort(has_gpu, after_earlier_tests, expected):
    plain = results.TestRun(test="a", nodeid="a", width=None)
    other = results.TestRun(test="b", nodeid="b", width=None, has_gpu=has_gpu)
    last = Conditions(after_earlier_tests=after_earlier_tests)
    assert children_at_once([([plain], Conditions()), ([plain, other], last)], 6) == expected


@pytest.mark.parametrize(("cores", "count", "expected"), [(2, 3, 3), (2, 4, 2), (1, 2, 1)])
def test_a_last_child_does_not_run_alone(cores, count, expected):
    assert children_at_once([([], Conditions())] * count, cores) == expected


@pytest.mark.parametrize(
    ("seconds", "widths", "is_shared", "sizes"),
    [
        ([0.08] * 5, [1] * 5, False, [2, 2, 1]),
        ([0.001, 9, 0.001, 0.001], [1] * 4, False, [1, 1, 2]),
        ([0.001] * 3, [1, 2, 2], False, [1, 2]),
        ([0.001] * 3, [1] * 3, True, [1, 1, 1]),
    ],
)
def test_only_short_tests_of_one_width_are_sent_together(seconds, widths, is_shared, sizes):
    tests = [
        results.TestRun(test="a", nodeid="a", width=width, seconds=own)
        for own, width in zip(seconds, widths, strict=True)
    ]
    groups = [tests[group] for group in _groups(tests, is_shared=is_shared)]
    assert list(map(len, groups)) == sizes
