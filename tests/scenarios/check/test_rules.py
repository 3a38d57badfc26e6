"""`ignore`, tolerances by key, `compare` and `store`, from a recording to a check."""

import pytest

FIT = """
import time

def fit():
    x, jac = np.linspace(1, 2, 50), np.linspace(3, 4, 50)
    return {"x": x + knob("X"), "info": {"jac": jac + knob("JAC"), "seconds": time.time()}}
"""
VECTORS = """
from pytest_numgold import up_to

def vectors():
    x = np.random.default_rng(0).standard_normal((20, 4))
    return nudged(x, width()) * np.where(np.arange(4) == width() % 4, -1, 1) + knob("BUG")

def by_first_row(actual, reference):
    return actual * np.sign(actual[0] * reference[0])
"""


@pytest.mark.parametrize(
    "source",
    [
        "def test_array(): assert_golden(fit(), ignore='seconds', tol={'jac': 1e-6})",
        "@pytest.mark.golden(ignore=['info.sec*'], atol={'info': 4e-6})\n"
        "def test_array(): assert_golden(1); assert_golden(fit(), 'fit')",
        "pytestmark = pytest.mark.golden(ignore=['seconds', 'other'], tol={'jac': 1, 'y': 1})\n"
        "def test_array(): assert_golden(fit(), tol={'info.jac': 1e-6})",
    ],
)
def test_rules_by_key(project, source):
    project.write(FIT + source).record("--widths", "1")
    assert "seconds" not in project.path().read_text()
    project.run("--widths", "1").expect("0 by tolerance", passed=1)
    project.run("--widths", "2", JAC=1e-6).expect(passed=1)
    project.run("--widths", "2", JAC=1e-5).expect("['jac']", failed=1)
    project.run("--widths", "2", X=1e-8).expect("['x']", failed=1)
    project.run("--widths", "1", JAC=1e-6).expect("failed the bitwise check", failed=1)

    project.commit().record("--widths", "1", JAC=1e-6)
    assert "1 moved within tolerance" in project.numgold("diff")[1]


@pytest.mark.parametrize(
    "source",
    [
        "def test_array(): assert_golden(fit(), tol={'jacobian': 1})",
        "@pytest.mark.golden(ignore='jacobian')\ndef test_array(): assert_golden(fit())",
    ],
)
def test_a_key_that_matches_nothing_is_an_error(project, source):
    run = project.write(FIT + source).run("--regen-goldens")
    run.expect("'jacobian' of", "'info.jac'", failed=1)
    assert not project.stored()


def test_a_part_can_be_ignored_after_it_was_recorded(project):
    project.write(FIT + "def test_array(): assert_golden(fit())").record("--widths", "1")
    project.write(FIT + "def test_array(): assert_golden(fit(), ignore='seconds')")
    project.run("--widths", "1").expect("1 bitwise", passed=1)
    project.run("--widths", "1", X=1e-15).expect(failed=1)
    project.run("--add-goldens", "--widths", "1,2").expect("no longer checks", passed=2)
    assert "seconds" not in project.path().read_text()
    project.run("--widths", "1,2").expect("2 bitwise", passed=2)


def test_a_flip_between_widths_gets_its_cure(project):
    project.write(VECTORS + "def test_array(): assert_golden({'v': vectors()})")
    run = project.run("--regen-goldens", "--widths", "1,2")
    run.expect('pass compare={"v": up_to.sign(axis=0)}', passed=2, errors=1)
    assert "threading bug" not in run


@pytest.mark.parametrize("rule", ["up_to.sign(axis=0)", "by_first_row"])
def test_a_rule_holds_from_the_recording_on(project, rule):
    project.write(VECTORS + f"def test_array(): assert_golden(vectors(), compare={rule})")
    project.record("--widths", "1,2", "-p", "xdist", "-n", "1")
    assert project.tolerance() is None
    project.run("--widths", "1,2,3", "--golden-strict").expect("2 bitwise", passed=3)
    project.run("--widths", "3", BUG=1e-6).expect(f"under {rule}", failed=1)
    project.run("--add-goldens", "--widths", "3").expect("environments only", passed=1)

    project.commit().record("--widths", "4")
    verdict = "moved within tolerance" if "up_to" in rule else "without the test's own rule"
    assert verdict in project.numgold("diff")[1]


def test_the_bitwise_check_takes_the_raw_bits(project):
    source = "def test_array(): assert_golden(np.r_[1.0, 2] * knob('BY', 1), compare=up_to.sign())"
    project.write(VECTORS + source).record("--widths", "1")
    project.run("--widths", "1", BY=-1).expect("It would pass the tolerance", failed=1)
    project.run("--widths", "1", "--accept-goldens", BY=-1).expect("accepted", passed=1)


def test_a_sketch_stands_for_a_large_value(project):
    source = """
        def test_array():
            weights = np.random.default_rng(0).standard_normal((3000, 2000), "f4")
            weights[1234, 567] += knob("BUG")
            assert_golden({"w": weights}, store=os.environ.get("STORE", "sketch"))
    """
    project.write(source).record("--widths", "1", STORE="whole").expect('store="sketch"', "LFS")
    assert "LFS" not in project.record("--widths", "1")
    assert sum(map(len, project.stored().values())) < 64_000
    project.run("--widths", "1,2", BUG=1e-6).expect("failed the bitwise check", passed=1, failed=1)
    project.run("--widths", "2", BUG=0.01).expect("has an element that is off by about", failed=1)


def test_generated_tokens_lead_the_message(project):
    project.write("""
        def test_array():
            scores = np.random.default_rng(0).uniform(0, 1, (1, 4, 50)).astype("f4")
            scores[0, 2, [7, 9]] = 2, 2 + knob("LEAD", -1e-6)
            scores[0, 3] *= 1 if scores[0, 2].argmax() == 7 else -1
            assert_golden({"scores": scores, "tokens": scores.argmax(-1)})
    """).record("--widths", "1")
    message = project.run("--widths", "2", LEAD=1e-6).expect(failed=1).message
    assert "['tokens']" in message[2] and "first at [0, 2], got 9, golden 7" in message[2]


def test_mixed_eigenvectors_get_their_cure(project):
    project.write("""
        def test_array():
            vectors = np.linalg.qr(np.random.default_rng(0).standard_normal((9, 9)))[0]
            c, s = np.cos(knob("TURN")), np.sin(knob("TURN"))
            vectors[:, :2] = vectors[:, :2] @ [[c, s], [-s, c]]
            assert_golden({"w": np.r_[1.0, 1:9], "v": vectors})
    """).record("--widths", "1")
    project.run("--widths", "2", TURN=1).expect('compare={"v": up_to.eigenspaces("w")}', failed=1)
