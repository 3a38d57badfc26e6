import pytest

from pytest_numgold import results
from pytest_numgold.rerun.reruns import Conditions, children_at_once


@pytest.mark.parametrize(
    ("has_gpu", "after_earlier_tests", "expected"),
    [(False, False, 6), (True, False, 1), (False, True, 1)],
)
def test_children_take_turns_on_a_gpu_and_as_a_last_resort(has_gpu, after_earlier_tests, expected):
    plain = results.TestRun(test="a", nodeid="a", width=None)
    other = results.TestRun(test="b", nodeid="b", width=None, has_gpu=has_gpu)
    last = Conditions(after_earlier_tests=after_earlier_tests)
    assert children_at_once([([plain], Conditions()), ([plain, other], last)], 6) == expected
