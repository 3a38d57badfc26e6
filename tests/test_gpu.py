import pytest
import torch

from pytest_numgold import assert_agrees, assert_gradients, deterministic
from support import normal

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

PRODUCT = """
import torch

def test_array():
    torch.backends.cuda.matmul.allow_tf32 = bool(knob("TF32"))
    a = np.random.default_rng(0).standard_normal((256, 256), dtype=np.float32)
    a = torch.tensor(a, device=os.environ.get("DEVICE", "cpu"))
    assert_golden((a @ a).cpu() if knob("MOVE") else a @ a)
"""


@pytest.mark.parametrize("move", [0, 1])
def test_a_gpu_checks_a_cpu_golden_then_adds_its_own_bits(project, move):
    project.write(PRODUCT).record(fresh=True)
    gpu = {"fresh": True, "DEVICE": "cuda", "MOVE": move}
    project.run(**gpu).expect("device cpu -> cuda", passed=1)
    project.run("--add-goldens", **gpu).expect(passed=1)
    project.run(**gpu).expect("1 bitwise", passed=1)
    project.run(fresh=True).expect("1 bitwise", passed=1)
    assert project.entries()["#1"]["records"][-1]["cuda"]
    assert torch.cuda.get_device_name() in project.numgold("show")[1]


def test_tf32_is_named(project):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("no TF32")
    project.write(PRODUCT).record(fresh=True)
    project.run(fresh=True, DEVICE="cuda", TF32=1).expect("TF32 is on for cuda.matmul", failed=1)


def test_calibration_says_that_it_cannot_reach(project):
    run = project.write(PRODUCT).record("--calibrate-goldens", fresh=True, DEVICE="cuda")
    assert "can't reach a GPU" in run
    assert project.tolerance() is None


@pytest.mark.filterwarnings("ignore:too late")
def test_deterministic_seeds_and_restores_the_gpu():
    state = torch.cuda.get_rng_state()
    with deterministic(1):
        first = torch.rand(3, device="cuda")
    with deterministic(1):
        assert torch.equal(torch.rand(3, device="cuda"), first)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_live_assertions():
    a = torch.from_numpy(normal(64, 64))
    assert_agrees(a.cuda() @ a.cuda(), a @ a)
    assert_gradients(torch.nn.Linear(4, 2).cuda(), a[:3, :4].cuda())
