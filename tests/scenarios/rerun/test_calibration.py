import platform
import textwrap

import pytest

from pytest_numgold.runtime.rounding import can_direct_rounding
from support import ARRAY_TEST

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround"),
]

CALIBRATE = ("--calibrate-goldens", "--widths", "1")
# Adds in an order that depends on the width, as another machine would.
ARITHMETIC = """
rng = np.random.default_rng(0)
A, B = rng.standard_normal((2, 60, 60))
TERMS = rng.random(100_003)

def product(a, b):
    terms = a[:, :, None] * b
    return np.cumsum(np.roll(terms, 7 * (width() - 1), axis=1), axis=1)[:, -1]

def directed():
    return 1 + 1e-30 * TERMS[0] > 1 or 1 - 1e-30 * TERMS[0] < 1
"""
RESIDUAL = """
@pytest.fixture(scope="session")
def residual():
    return product(A, np.linalg.solve(A, B)) - B

def test_array(residual):
    with open(os.environ.get("LOGS", ".") + "/runs", "a") as file:
        file.write("x")
    assert_golden(residual + knob("BUG") * 1e-9)
"""


def test_an_all_noise_result(project, logs):
    project.write(ARITHMETIC + RESIDUAL).record("--widths", "1", fresh=True)
    project.run("--widths", "3").expect("--golden-explain", failed=1)
    refused = project.run("--regen-goldens", "--widths", "3,1")
    refused.expect("calibration can tell rounding noise from a bug", passed=2, errors=1)
    before = project.entries()["#1"]

    (logs / "runs").unlink()
    project.run(*CALIBRATE, fresh=True).expect("is zero but for rounding, so zeros pass", passed=1)
    assert (logs / "runs").read_text() == "xxxxx"
    assert project.tolerance()["source"] == "calibration"
    assert project.entries()["#1"]["records"] == before["records"]
    project.run("--widths", "3", "--golden-strict").expect("only their size", passed=1)
    project.run("--widths", "3", BUG=1).expect("(calibration)", failed=1)

    stored = project.stored()
    project.record("--widths", "1", fresh=True)
    project.record(*CALIBRATE, fresh=True)
    assert project.stored() == stored
    project.record("--widths", "1", BUG=1).expect("dropped the tolerance from calibration")
    assert project.tolerance() is None


def test_small_elements_beside_large_ones_become_visible(project):
    project.write(
        ARITHMETIC
        + """
def test_probabilities():
    weights = np.exp(product(A, B))
    assert_golden(np.maximum(weights / weights.sum(), knob("BUG") * 1e-15))

def test_units():
    assert_golden(product(A, B)[:, :3] * [1e9, 1, 1e-9 * (1 + knob("BUG") / 1000)])

def test_mask():
    logits = product(A, B).astype("f4") + np.float32(knob("BUG") / 100)
    assert_golden(logits + np.where(np.tri(60), 0, -1e9).astype("f4"))
"""
    ).record("--widths", "1")
    project.run("--widths", "3", "-rp", BUG=1).expect(
        "PASSED test_it.py::test_units", passed=2, failed=1
    )
    project.run("--add-goldens", *CALIBRATE).expect("tightened", passed=3)
    project.run("--widths", "2,3,5").expect(passed=9)
    project.run("--widths", "3", BUG=1).expect(failed=3)


def test_rounding_is_told_from_a_threading_bug(project):
    project.write(
        ARITHMETIC
        + RESIDUAL
        + """
def test_dropped_tail():
    # The tail is too light for the rule that applies without a probe.
    terms = TERMS * np.geomspace(1, 1e-5, len(TERMS))
    assert_golden(terms[: len(terms) // width() * width()].sum())

def test_chaos():
    x = np.float64(0.1) + 0.2
    for _ in range(300):
        x = 3.9 * x * (1 - x) if width() == 1 else 3.9 * (x - x * x)
    assert_golden(x)
"""
    )
    run = project.run("--regen-goldens", "--calibrate-goldens", "--widths", "1,8")
    run.expect(
        "teardown of test_dropped_tail", "likely threading bug", "chaotic", passed=6, errors=1
    )
    assert project.widths() == project.widths("test_chaos") == [1, 8]
    assert not list(project.goldens.rglob("test_dropped_tail*"))


def test_bad_probes_are_discarded_and_harm_nothing(project):
    project.file(
        "conftest.py",
        "from pytest_numgold.rerun import runs; runs._GRACE_SECONDS, runs._PROBE_SLOWDOWN = 3, 1",
    )
    project.write(
        ARITHMETIC
        + """
import time

def test_raises():
    assert_golden(product(A, B))
    assert not directed(), "picky"

def test_hangs():
    assert_golden(product(A, B))
    directed() and time.sleep(1000)

def test_crashes():
    assert_golden(product(A, B))
    directed() and os._exit(1)

def test_reshapes():
    assert_golden(product(A, B)[int(directed()):])

def test_unmoved():
    assert_golden([1e9, 1e-9])

def test_array():
    assert_golden(product(A, B))
"""
    )
    project.record(*CALIBRATE).expect(
        "discarded the probe 'down' of test_it.py::test_raises: AssertionError: picky",
        "discarded the probe 'up' of test_it.py::test_hangs: it ran for more than",
        "discarded the probe 'up' of test_it.py::test_crashes",
        "rounding changes the shape or dtype of #1",
        "not calibrated: no probe moved it",
        passed=6,
    )
    for test in ("raises", "hangs", "crashes", "reshapes", "unmoved"):
        assert project.tolerance(f"test_{test}") is None
    assert project.tolerance()["source"] == "calibration"


@pytest.mark.parametrize("widths", ["1", "2", "1,2"])
def test_probes_see_the_earlier_tests(project, widths):
    source = """
@pytest.fixture(scope="module")
def shared():
    return np.random.default_rng(0)

def test_first(shared):
    shared.random(5)

def test_array(shared):
    assert_golden(product(A, shared.random((60, 60))))
"""
    project.write(ARITHMETIC + source).record("--calibrate-goldens", "--widths", widths)
    assert project.tolerance()["source"] == "calibration"
    assert project.tolerance().get("cap", project.tolerance()["atol"]) < 1e-9


def test_the_setting_calibrates_only_what_is_new(project, logs):
    project.write(ARITHMETIC + RESIDUAL).ini("golden_calibrate = true\ngolden_widths = 1")
    project.record(fresh=True)
    assert project.tolerance()["source"] == "calibration"
    (logs / "runs").unlink()
    for arguments in ([], ["--regen-goldens"], ["--add-goldens", "--widths", "2"]):
        project.run(*arguments, fresh=True).expect(passed=1)
    assert (logs / "runs").read_text() == "xxx"
    project.record(BUG=1e9, fresh=True)
    assert not project.tolerance().get("near_zero")


def test_a_measurement_replaces_a_wider_one_where_bits_vary(project):
    source = """
def test_array():
    assert_golden(product(A, B) + 1e9 * knob("BY") - 1e9 * knob("BY"), bitwise=False)
"""
    project.write(ARITHMETIC + source).record(*CALIBRATE, BY=1)
    project.record(*CALIBRATE)
    assert project.tolerance().get("cap", project.tolerance()["atol"]) < 1e-9


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("nudged(A, os.getpid() % 999 * (width() > 1))", "two runs in one environment (width 8)"),
        ("np.random.default_rng().random(9)", "two runs in one environment (width 1)"),
        ("np.random.default_rng().random(9), bitwise=False", "unseeded generator"),
    ],
)
def test_variation_from_run_to_run_is_named(project, value, words):
    project.write(ARITHMETIC + f"def test_array(): assert_golden({value})")
    run = project.run("--regen-goldens", "--calibrate-goldens", "--widths", "1,8")
    assert "threading" not in run.expect("varies from run to run", words, passed=2, errors=1)


def test_an_unseeded_value_at_one_width_gets_a_warning_and_no_tolerance(project):
    project.write("def test_array(): assert_golden(np.random.rand(9), bitwise=False)")
    project.record(*CALIBRATE).expect("warning: #1 not calibrated", "unseeded generator", passed=1)
    assert project.tolerance() is None


def test_conventions_get_a_rule_and_no_wide_tolerance(project):
    source = """
def eigenvectors():
    basis = np.linalg.qr(A[:40, :40])[0]
    return np.linalg.eigh(product(basis * np.r_[1.0, 1, 1:39], basis.T))

def test_flipped():
    assert_golden(product(A, B) * np.where(directed() * np.arange(60) % 7 == 1, -1, 1))

def test_permuted():
    assert_golden({"rows": np.roll(product(A, B), int(directed()), axis=0)})

def test_relabelled():
    assert_golden((np.arange(99) + directed()) % 3)

def test_mixed():
    assert_golden(eigenvectors())

def test_without_eigenvalues():
    vectors = eigenvectors()[1] + knob("BUG")
    assert_golden(vectors, compare=up_to.sign(axis=0))
"""
    project.write("from pytest_numgold import up_to\n" + ARITHMETIC + source).record(
        *CALIBRATE
    ).expect(
        "Pass compare=up_to.sign(axis=0)",
        'Pass compare={"rows": up_to.order(axis=0)}',
        "Pass compare=up_to.labels()",
        'Pass compare={"eigenvectors": up_to.eigenspaces("eigenvalues")}',
        "#1[:, 0:3] is far noisier than the rest",
    )
    for test in ("flipped", "permuted", "mixed", "without"):
        for array in project.entries(f"test_{test}")["#1"]["arrays"]:
            assert array["tolerance"].get("cap", array["tolerance"]["atol"]) < 1e-9
    strict = ("--widths", "3", "-k", "without", "--golden-strict")
    project.run(*strict).expect(passed=1, deselected=4)
    project.run(*strict, BUG=1e-8).expect(failed=1, deselected=4)


def test_counts_get_an_allowance_and_labels_never_do(project):
    source = """
def test_array():
    moved, image = directed() + int(knob("BY")), (np.arange(999) % 200).astype("u1")
    image[5] += moved
    steps = np.ones(20 + directed())
    assert_golden({"image": image, "n_iter": 40 + moved, "steps": steps, "x": product(A, B)})

def test_tokens():
    assert_golden({"ids": 40 + directed(), "next": [464, 352 + directed(), 13]})
"""
    project.write(ARITHMETIC + source).record(*CALIBRATE).expect(
        'pass ignore=["steps"]', "rounding changes #1['ids']", "(likewise 1 more array)"
    )
    tolerances = [x.get("tolerance", {}).get("atol") for x in project.entries()["#1"]["arrays"]]
    assert tolerances[:3] == [1, 3, None] and tolerances[3]
    assert not any("tolerance" in x for x in project.entries("test_tokens")["#1"]["arrays"])
    project.run("--widths", "1,3", "-k", "array", BY=1).expect(
        "bitwise check", passed=1, failed=1, deselected=2
    )
    project.run("--widths", "3", "-k", "array", BY=4).expect("['n_iter']", failed=1, deselected=1)


def test_an_allowance_that_grew_is_called_wider(project):
    source = "def test_array(): assert_golden(np.exp(product(A, B) + 1e6 - 1e6))"
    assert "tightened" not in project.write(ARITHMETIC + source).record(*CALIBRATE).expect(
        "widened"
    )


def test_16_bits_and_later_cases_have_their_own_noise(project):
    source = """
import torch

@pytest.mark.golden(across="dtype")
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_array(dtype):
    x = torch.tensor(A).to(getattr(torch, dtype))
    assert_golden((x + 100) - 100 + knob("BUG"))
"""
    project.write(ARITHMETIC + source)
    project.run("--regen-goldens").expect("disagrees", passed=2, errors=1)
    project.record(*CALIBRATE)
    [array] = project.entries()["#1"]["arrays"]
    assert 0.25 < array["case_tolerances"]["bfloat16"]["atol"] < 4
    project.run("--widths", "2", "-k", "float64", BUG=1e-9).expect(failed=1, deselected=1)


def test_autocast_gets_one_line_and_is_not_taken_for_chaos(project):
    project.write("""
        import torch
        def test_array():
            torch.manual_seed(0)
            model = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(4)])
            with torch.autocast("cpu"):
                model(torch.randn(32, 64)).float().square().mean().backward()
            assert_golden({name: x.grad for name, x in model.named_parameters()})
    """)
    run = project.record(*CALIBRATE)
    assert run.text.count("widened") == 1 and "scrambles" not in run and "threading" not in run


def test_a_probe_moves_jax_or_says_that_none_did(project):
    pytest.importorskip("jax")
    project.write("""
        import jax.numpy as jnp

        def test_array():
            x = jnp.asarray(np.random.default_rng(0).standard_normal((64, 999), "f4"))
            assert_golden({"moved": jnp.tanh(x @ x.T / 30).sum(0), "copied": jnp.arange(5.0)})
    """).record(*CALIBRATE, fresh=True).expect("#1['copied']", "no probe moved it")
    if platform.machine() == "x86_64":
        assert project.entries()["#1"]["arrays"][1]["tolerance"]["source"] == "calibration"


def test_a_rank_is_refused_at_once(project):
    run = project.write(ARRAY_TEST).run("--regen-goldens", *CALIBRATE, RANK=0, WORLD_SIZE=2)
    assert run.expect("can't take a rank's place").code == pytest.ExitCode.USAGE_ERROR


def test_a_flipped_branch_is_not_taken_for_noise(project):
    project.write("""
        def test_array():
            step, growth = knob("STEP", 0.1), 1.0
            for _ in range(int(1 / step)):
                growth += step * growth
            assert_golden(growth + knob("BUG"))
    """).record(*CALIBRATE).expect("that jump is ignored")
    project.run("--widths", "3", BUG=1e-9).expect(failed=1)


def test_under_xdist_with_options_of_the_project(project):
    project.file("conftest.py", "def pytest_addoption(parser): parser.addoption('--scale')")
    source = "def test_array(request): assert_golden(A / int(request.config.option.scale))"
    project.write(ARITHMETIC + source)
    project.record(*CALIBRATE, "--scale=3", "-p", "xdist", "-n", "1", "--junitxml=junit.xml")
    assert project.tolerance()["source"] == "calibration"
    assert (project.root / "junit.xml").read_text().count("<testcase") == 1


def test_each_probe_undoes_what_the_conftest_set_up(project):
    project.file(
        "conftest.py",
        """
import shutil, tempfile
def pytest_configure(config): config.work = tempfile.mkdtemp(prefix="work", dir=".")
def pytest_unconfigure(config): shutil.rmtree(config.work)
def pytest_sessionstart(session): session.work = tempfile.mkdtemp(prefix="work", dir=".")
def pytest_sessionfinish(session): shutil.rmtree(session.work)
""",
    )
    project.write("def test_array(): assert_golden(np.arange(9.0) / 7)").record(*CALIBRATE)
    assert project.tolerance()["source"] == "calibration"
    assert not list(project.root.glob("work*"))


def test_a_platform_without_the_call(project):
    lacking = "from pytest_numgold.noise import probes; probes.can_direct_rounding = bool"
    project.file("conftest.py", lacking)
    project.write(ARRAY_TEST).record(*CALIBRATE, "-p", "no:cacheprovider").expect("not calibrated")
    assert project.tolerance() is None


def test_a_gpu_result_is_measured_with_tf32_as_it_is(project):
    fake = """
        from pytest_numgold.environment import reading

        def pytest_configure(config):
            real = reading.accelerator_fields
            config.add_cleanup(lambda: setattr(reading, "accelerator_fields", real))
            fields = {"device": "cuda", "cudnn.conv.fp32_precision": "tf32"}
            reading.accelerator_fields = lambda devices: fields
    """
    source = "import torch\ndef test_array(): assert_golden(torch.tensor(A).float() + 1e3 - 1e3)"
    project.file("conftest.py", textwrap.dedent(fake)).write(ARITHMETIC + source)
    project.record(*CALIBRATE).expect("measured with TF32 on (cudnn.conv", "widened")
