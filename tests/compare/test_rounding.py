import math

import pytest

from pytest_numgold.compare.rounding import could_be_rounding, looks_like_rounding


@pytest.mark.parametrize(
    ("dtype", "share", "looks_like_it", "could_be"),
    [
        ("float64", 1e-14, True, True),
        ("float64", 2e-14, False, True),
        ("float64", 2e-8, False, False),
        ("complex64", 7e-6, True, True),
        ("float32", 3e-4, False, True),
        ("float32", 4e-4, False, False),
        ("float16", 1.9e-3, True, True),
        ("bfloat16", 2e-2, False, True),
        ("float32", math.inf, False, False),
        ("int64", 1e-18, False, False),
    ],
)
def test_the_two_bounds(dtype, share, looks_like_it, could_be):
    assert looks_like_rounding(share * 1000, 1000, dtype) is looks_like_it
    assert could_be_rounding(share * 1000, 1000, dtype) is could_be
