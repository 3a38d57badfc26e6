"""The decisions about GPUs, on plain records, since no GPU may be at hand."""

import numpy as np
import pytest

from pytest_numgold.check.capture import Capture, stage
from pytest_numgold.check.context import Settings
from pytest_numgold.check.stored import check_stored
from pytest_numgold.environment import matching
from pytest_numgold.record.plan import MOST_VERSIONS, add_records
from pytest_numgold.report.failure import failure_text
from pytest_numgold.store.files import Files
from pytest_numgold.store.folder import Folder, Golden
from pytest_numgold.values.walk import flatten_ignoring

CPU = {"device": "cpu", "torch.threads": 1, "cudnn.conv.fp32_precision": "tf32"}
H100 = CPU | {
    "device": "cuda",
    "gpu": "H100 (capability 9.0, 132 multiprocessors)",
    "cuda.version": "12.8",
    "value_held_on": "accelerator",
}
MOVED = H100 | {"value_held_on": "cpu"}
OTHER_GPU = {"gpu": "H100 (capability 9.0, 114 multiprocessors)"}
VALUE = np.float32(1.5)


def captured(value, environment):
    return Capture(name="x", value=flatten_ignoring(value), environment=environment)


def check(recorded, current, value, tmp_path):
    files, known = Files(tmp_path), {}
    run = stage(captured(VALUE, recorded), files, "a.py::test")
    add_records(run.entry, [run], known)
    folder = Folder(files)
    folder.environment = known.get
    return check_stored(captured(value, current), Golden(run.entry, folder, "a.json"), Settings())


@pytest.mark.parametrize(
    ("recorded", "current", "method"),
    [
        (H100, H100, "bitwise"),
        (MOVED, MOVED, "bitwise"),
        (H100, H100 | OTHER_GPU, "tolerance"),
        (H100, H100 | {"cuda.version": "13.0"}, "tolerance"),
        (H100, H100 | {"cudnn.conv.fp32_precision": "ieee"}, "tolerance"),
        (CPU, MOVED, "tolerance"),
        (MOVED, CPU, "tolerance"),
        (MOVED, MOVED | OTHER_GPU, "tolerance"),
        (CPU, CPU | {"a field of a later release": 1}, "bitwise"),
        (CPU | {"scipy.version": "1.0"}, CPU, "bitwise"),
    ],
)
def test_which_comparison_runs(recorded, current, method, tmp_path):
    result = check(recorded, current, np.nextafter(VALUE, np.float32(2)), tmp_path)
    assert (result.method, result.passed) == (method, method == "tolerance")


def test_tf32_is_named_and_widens_nothing(tmp_path):
    result = check(CPU, H100, VALUE * np.float32(1.0003), tmp_path)
    assert not result.passed
    assert "TF32 is on for cudnn.conv" in failure_text(result)
    assert "device cpu -> cuda" in failure_text(result)


def test_tf32_counts_only_where_it_can_act():
    assert not matching.tf32_switches(CPU)
    assert not matching.tf32_switches(H100 | {"$NVIDIA_TF32_OVERRIDE": "0"})


def test_cudnn_benchmark_voids_the_bitwise_promise_on_a_gpu():
    assert matching.voids_bitwise(H100 | {"cudnn.benchmark": True})
    assert not matching.voids_bitwise(CPU | {"cudnn.benchmark": True})


def test_a_width_names_the_pools_that_lack_it():
    assert (
        matching.width_of({"a.threads": 8, "numba.threads": 2, "xla.threads": 2})
        == "8 (numba 2, xla 2)"
    )


def test_upgrades_evict_only_their_own_kind(tmp_path):
    known, records = {}, []
    for environment in (CPU, *(H100 | {"cuda.version": f"12.{n}"} for n in range(9))):
        run = stage(captured(VALUE, environment), Files(tmp_path), "a.py::test")
        run.entry.records = records
        add_records(run.entry, [run], known)
        records = run.entry.records
    assert [x.cuda for x in reversed(records)] == [
        None,
        *(f"12.{n}" for n in range(9 - MOST_VERSIONS, 9)),
    ]
