"""What `make test-gpu` runs. Without a GPU they run against a fake, so that they don't go stale."""

import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from faked_cuda import faked_card

from pytest_numgold import assert_agrees, assert_gradients, deterministic
from pytest_numgold.environment.accelerators import gpu_health
from pytest_numgold.environment.reading import read_environment
from support import ARRAY_TEST, normal

IS_FAKED = not torch.cuda.is_available()
REAL = pytest.mark.skipif(IS_FAKED, reason="needs a CUDA GPU")
pytestmark = [pytest.mark.slow, pytest.mark.thorough]

PRODUCT = """
import torch

def test_array():
    torch.backends.cuda.matmul.allow_tf32 = bool(knob("TF32"))
    a = np.random.default_rng(0).standard_normal((256, 256), dtype=np.float32)
    a = torch.tensor(a, device=os.environ.get("DEVICE", "cpu"))
    assert_golden((a @ a).cpu() if knob("MOVE") else a @ a)
"""

OTHER_LIBRARIES = {
    "jax": """
        import jax, jax.numpy as jnp
        def test_array():
            values = np.linspace(1, 2, 4096, dtype=np.float32)
            device = jax.devices("gpu" if knob("GPU") else "cpu")[0]
            assert_golden(jnp.exp(jax.device_put(values, device)))
    """,
    "cupy": """
        def test_array():
            xp = __import__("cupy") if knob("GPU") else np
            assert_golden(xp.exp(xp.asarray(np.linspace(1, 2, 4096, dtype=np.float32))))
    """,
}

ATOMICS = """
import torch

def test_array():
    terms = torch.tensor(np.random.default_rng(0).random(2**20, "f4"), device="cuda")
    bins = torch.arange(len(terms), device="cuda") % 256
    assert_golden(torch.zeros(256, device="cuda").index_add_(0, bins, terms))
"""
POOL = "def pool(total, bins, terms):\n    return total.index_add_(0, bins, terms) / 400\n"
POOLED = (
    'torch.zeros(256, device="cuda").index_add_(0, bins, terms)',
    '__import__("model").pool(torch.zeros(256, device="cuda"), bins, terms)',
)

CONVOLUTION = """
import torch

def test_array():
    x, weight = np.random.default_rng(0).standard_normal((2, 32, 32, 16, 16), dtype=np.float32)
    x, weight = (torch.tensor(y, device=os.environ.get("DEVICE", "cpu")) for y in (x, weight))
    assert_golden(torch.conv2d(x, weight[..., :3, :3] / 17) + knob("SHIFT"))
"""

DROPOUT = """
import torch

def test_array():
    torch.manual_seed(0)
    assert_golden(torch.nn.functional.dropout(torch.ones(1000, device=os.environ["DEVICE"])))
"""


@pytest.fixture
def project(gpu_project, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if IS_FAKED:  # a fake card stops with its run, which therefore needs no new process
        run = gpu_project.run
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), os.pathsep)

        def run_with_card(*flags, fresh, **variables):
            is_calibrated = not (gpu_project.root / "pytest.ini").exists()
            return run("-pfaked_cuda", *flags, fresh=is_calibrated or None, **variables)

        gpu_project.run = run_with_card
    return gpu_project


@pytest.fixture
def card():
    with faked_card() if IS_FAKED else nullcontext():
        yield


@pytest.mark.parametrize("move", [0, 1])
def test_a_gpu_checks_a_cpu_golden_then_adds_its_own_bits(project, move):
    project.write(PRODUCT).record(fresh=True)
    gpu = {"fresh": True, "DEVICE": "cuda", "MOVE": move}
    project.run(**gpu).expect("device cpu -> cuda", passed=1)
    project.run("--add-goldens", **gpu).expect(passed=1)
    project.run(**gpu).expect("1 bitwise", passed=1)
    project.run(fresh=True).expect("1 bitwise", passed=1)
    assert "multiprocessors" in project.numgold("show")[1]


@REAL
@pytest.mark.parametrize("library", OTHER_LIBRARIES)
def test_the_values_of_other_libraries(project, library):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    project.write(OTHER_LIBRARIES[library]).record(fresh=True, JAX_PLATFORMS="cpu")
    gpu = {"fresh": True, "GPU": 1, "XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    project.run("--add-goldens", **gpu).expect("device cpu -> cuda", passed=1)
    project.run(**gpu).expect("1 bitwise", passed=1)
    if library == "jax":
        project.record(fresh=True, GPU=1)
        project.run(fresh=True, GPU=1).expect("0 bitwise, 1 by tolerance", passed=1)


def test_the_examples_pass_against_their_cpu_goldens_then_repeat(project, pytestconfig):
    for folder in ("tests/examples", "goldens"):
        shutil.copytree(pytestconfig.rootpath / folder, project.root / folder)
    (project.root / "tests/examples/test_jax.py").unlink()  # which has no case on a GPU
    options = {"fresh": True}
    assert project.run("--add-goldens", **options).expect("added width", "on cuda").code == 0
    assert project.run(**options).expect(" bitwise, 0 by tolerance").code == 0


def test_atomics_are_refused_where_equal_bits_are_asked_for(project):
    run = project.write(ATOMICS).run("--regen-goldens", "--golden-repeat", "5", fresh=True)
    assert run.expect("varies from run to run").code == 1
    project.record("--golden-repeat", "5", "--golden-deterministic", fresh=True)
    project.run("--golden-deterministic", fresh=True).expect("1 bitwise", passed=1)


def test_atomics_need_no_argument(project):
    project.without_settings().file("model.py", POOL).write(ATOMICS.replace(*POOLED))
    run = project.record(fresh=True)
    run.expect("can't be bitwise", "index_add at", "marker deterministic")
    stored = project.commit().stored()
    assert "can't be bitwise" not in project.record(fresh=True) and project.stored() == stored
    project.run(fresh=True).expect("1 by tolerance: its last bits vary", passed=1)
    project.run("--golden-repeat", "3", fresh=True).expect("varies from run to run", failed=1)
    project.run("--golden-against", "main", fresh=True).expect("1 as near to main", passed=1)
    project.file("model.py", POOL.replace("400", "400.1"))
    run = project.run("--golden-explain", "--golden-review", "main", fresh=True)
    assert "it varies from run to run" not in run.expect("changed: model.py:2", failed=1)


def test_adding_a_gpu_to_a_cpu_golden_finds_its_variation(project):
    source = ATOMICS.replace('"cuda"', 'os.environ.get("DEVICE", "cpu")')
    project.without_settings().write(source).record("--golden-deterministic", fresh=True)
    project.run("--add-goldens", fresh=True, DEVICE="cuda").expect("can't be bitwise", passed=1)
    project.run(fresh=True, DEVICE="cuda").expect("its last bits vary", passed=1)


def test_a_convolution_passes_its_cpu_golden(project):
    project.without_settings().write(CONVOLUTION).record(fresh=True)
    run = project.run(fresh=True, DEVICE="cuda").expect(passed=1)
    assert ("the wider tolerance for TF32" in run) == (IS_FAKED or torch.cuda.is_tf32_supported())
    project.run(fresh=True, DEVICE="cuda", SHIFT=0.02).expect(failed=1)


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_another_stream_of_random_numbers_is_named(project, first, second):
    project.write(DROPOUT).record(fresh=True, DEVICE=first)
    project.run(fresh=True, DEVICE=second).expect("random numbers on a GPU", failed=1)


@REAL
def test_the_cuda_libraries_are_read():
    fields = read_environment([str((torch.ones(2, 2).cuda() @ torch.ones(2, 2).cuda()).device)])
    assert fields["cublas.version"].startswith(torch.version.cuda.partition(".")[0] + ".")
    assert float(fields["cuda.driver.version"]) >= 11
    assert fields["cudnn.version"].isdecimal()
    assert {"cuda.blas_library", "cuda.tunable_op", "torch.attention.order"} <= fields.keys()


@REAL
@pytest.mark.skipif(not find_spec("pynvml"), reason="needs nvidia-ml-py")
def test_nvml_gives_the_temperature():
    assert any(" C, " in line for line in gpu_health({"device": "cuda"}))


def test_tf32_is_named(project):
    if not IS_FAKED and not torch.cuda.is_tf32_supported():
        pytest.skip("no TF32")
    project.write(PRODUCT).record(fresh=True)
    project.run(fresh=True, DEVICE="cuda", TF32=1).expect("TF32 is on for cuda.matmul", failed=1)


def test_calibration_measures_its_noise(project):
    source = PRODUCT.replace("else a @ a)", "else (a @ a + 1e4) - 1e4)")
    project.write(source).record("--calibrate-goldens", fresh=True, DEVICE="cuda").expect("widened")
    assert project.tolerance()["source"] == "calibration"


def test_edits_are_judged_in_float64(project):
    model = "def layer(x):\n    y = x @ x / 3\n    return y.tanh() * 0.51\n"
    source = "import model\n" + PRODUCT.replace("else a @ a)", "else model.layer(a / 8))")
    project.file("model.py", model).write(source).record(fresh=True, DEVICE="cuda")
    project.commit()
    project.file("model.py", model.replace("/ 3", "* (1 / 3) + 1 - 1").replace("0.51", "0.510001"))
    run = project.run("--golden-explain", fresh=True, DEVICE="cuda")
    run.expect("rounding: model.py:2", "changed: model.py:3", "in float64", failed=1)


def test_a_rerun_that_runs_out_of_memory_says_so(gpu_project):
    source = """
    if os.path.exists("ran"):
        raise RuntimeError("CUDA out of memory.")
    open("ran", "w").close()
    """
    run = gpu_project.write(ARRAY_TEST + source).record("--calibrate-goldens", fresh=True)
    run.expect("the GPU ran out of memory", "not calibrated")


def test_a_rerun_starts_once_the_cache_is_released(project):
    source = """
    torch.ones(1, device="cuda")
    print("test", file=open("log", "a"))
    torch.cuda.empty_cache = lambda: print("release", file=open("log", "a"))
    """
    project.write("import torch\n" + ARRAY_TEST + source).record("--calibrate-goldens", fresh=True)
    assert (project.root / "log").read_text().split()[:2] == ["test", "release"]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_without_the_wheels_the_script_says_how_to_make_them(tmp_path, pytestconfig):
    command = ["bash", pytestconfig.rootpath / "platforms/run-gpu", sys.executable, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "make gpu-wheels" in done.stderr


def test_deterministic_seeds_and_restores_the_gpu(card):
    state = torch.cuda.get_rng_state()
    with deterministic(1):
        first = torch.rand(3, device="cuda")
    with deterministic(1):
        assert torch.equal(torch.rand(3, device="cuda"), first)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_live_assertions(card):
    a = torch.from_numpy(normal(64, 64))
    assert_agrees(a.cuda() @ a.cuda(), a @ a)
    assert_gradients(torch.nn.Linear(4, 2).cuda(), a[:3, :4].cuda())
