import numpy as np
import pytest

from pytest_numgold.values.encoding import digest, raw_digest
from pytest_numgold.values.leaf import Leaf


@pytest.mark.parametrize("dtype", ["u1", "<f4", ">f8", "c16"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((300, 301), (1, 0)),
        ((1001, 777), (1, 0)),
        ((70_001, 9), (1, 0)),
        ((5, 130_003), (1, 0)),
        ((3, 67, 71, 53), (0, 3, 1, 2)),
        ((2, 1, 600, 500, 3), (4, 1, 0, 2, 3)),
    ],
)
def test_a_transposed_array_has_the_blocks_and_the_digest_of_its_copy(shape, axes, dtype):
    array = np.random.default_rng(0).integers(250, size=shape).astype(dtype).transpose(axes)[::-1]
    leaf, copy = (Leaf(x, array.dtype.name) for x in (array, array.copy()))
    for block, expected in zip(leaf.blocks(), copy.blocks(), strict=True):
        assert np.array_equal(block, expected)
    assert digest(leaf) == raw_digest(leaf) == digest(copy)
