import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pytest_numgold import load_golden
from pytest_numgold.check.capture import Capture, stage
from pytest_numgold.store.manifest import Manifest
from pytest_numgold.store.writer import Writer
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.inputs import rebuild, take_apart
from pytest_numgold.values.walk import flatten, flatten_ignoring

KEY = "test_a.py::test_b"
EXOTIC = [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn]
shapes = arrays.array_shapes(min_dims=0, min_side=0, max_side=7)
plain_arrays = arrays.arrays(arrays.scalar_dtypes(), shapes)
exotic_arrays = st.sampled_from(EXOTIC).flatmap(
    lambda dtype: arrays.arrays(f"u{np.dtype(dtype).itemsize}", shapes).map(lambda x: x.view(dtype))
)
long_doubles = arrays.arrays(int, shapes).map(lambda x: x / np.longdouble(3))
text = st.text(st.characters())
scalars = st.none() | st.booleans() | st.integers() | st.floats() | text | st.binary()
values = plain_arrays | exotic_arrays | long_doubles | scalars | st.lists(text, max_size=50)


def store(value, root):
    writer = Writer(Path(root))
    writer.open()
    run = stage(
        Capture(name="x", value=flatten_ignoring(value), environment={}), writer.staging, KEY
    )
    writer.commit(Manifest(KEY, {"x": run.entry}), {})
    writer.close()
    return Path(root, "test_a", "test_b.json")


def as_javascript_would(path):
    """Every number becomes a double, and whole ones lose their point."""

    def double(literal):
        number = float(literal)
        return int(number) if number.is_integer() and abs(number) < 1e21 else number

    data = json.loads(path.read_text(), parse_float=double, parse_int=double)
    path.write_text(json.dumps(data, sort_keys=True))


@settings(max_examples=400)
@given(values)
def test_values_come_back_exactly(value):
    with tempfile.TemporaryDirectory() as root:
        path = store(value, root)
        as_javascript_would(path)
        loaded = load_golden(path)["x"]
    assert identity(flatten(loaded)[""]) == identity(flatten(value)[""])


def test_array_files_open_with_numpy_alone(tmp_path):
    value = np.arange(100.0).reshape(4, 25).T
    store(value, tmp_path)
    [file] = tmp_path.rglob("*.npy")
    assert np.array_equal(np.load(file, allow_pickle=False), value)


def test_subnormals_survive_flush_to_zero(tmp_path):
    value = np.array([1e-42, 1], np.float32)
    torch.set_flush_denormal(True)
    try:
        loaded = load_golden(store(value, tmp_path))["x"]
    finally:
        torch.set_flush_denormal(False)
    assert loaded.tobytes() == value.tobytes()


def test_loading_what_is_not_a_manifest(tmp_path):
    with pytest.raises(FileNotFoundError, match="manifest"):
        load_golden(tmp_path)


inputs = st.recursive(
    scalars | arrays.arrays(arrays.floating_dtypes(endianness="="), shapes),
    lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(st.integers() | text, x),
    max_leaves=8,
)


@given(inputs | st.frozensets(st.integers(0, 7)))
def test_inputs_are_rebuilt_with_their_types(value):
    layout, leaves = take_apart({"x": value})
    assert repr(rebuild(json.loads(json.dumps(layout)), leaves)["x"]) == repr(value)


def test_tensor_inputs_stay_tensors():
    value = [torch.ones(2, requires_grad=True), torch.ones(2).bfloat16(), np.float32(2)]
    assert repr(rebuild(*take_apart({"x": value}))["x"]) == repr(value)
