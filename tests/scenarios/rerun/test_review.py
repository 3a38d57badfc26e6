"""`--golden-review` on suites that have no golden."""

import json

import pytest

from pytest_numgold.runtime.rounding import can_direct_rounding

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround"),
]

MODEL = """import random
import numpy as np

RATE = 0.51

def wave(n=50):
    '''
    >>> round(float(wave(7)[0]), 1)
    0.2
    '''
    x = np.sin(np.linspace(1, 2, n))
    return (x / 3 + x / 7) * RATE

def ramp():
    return np.linspace(1, 2, 50) / 3

def timed():
    return {"seconds": random.SystemRandom().random(), "noise": np.random.rand(20) * RATE}

def unused():
    return 1
"""
TESTS = """
import unittest
import model

@pytest.fixture(scope="module")
def shared():
    return model.wave(9)

def test_wave(shared):
    assert model.wave().mean() == pytest.approx(0.2, abs=0.1)

def test_timed(shared):
    model.timed()

class Ramp(unittest.TestCase):
    def test_ramp(self):
        self.assertAlmostEqual(model.ramp()[0], 0.33, places=1)
"""
BUG, HARMLESS = ("0.51", "0.5100001"), ("50) / 3", "50) * (1 / 3)")


@pytest.fixture
def suite(project):
    return project.file("model.py", MODEL).write(TESTS).commit()


def review(project, *flags, code, **outcomes):
    arguments = ("--golden-review=main", "--golden-report=.git/r.json", *flags)
    run = project.run(*arguments, fresh=True).expect(**outcomes)
    assert run.code == code, run
    run.report = json.loads((project.root / ".git/r.json").read_text())
    run.edits = [(x["definition"], x["verdict"]) for x in run.report["edits"]]
    run.moves = {(x["test"].rpartition(":")[2], x["name"]) for x in run.report["moves"]}
    return run


def test_a_bug_that_every_test_passes_is_named_and_nothing_is_stored(suite):
    edited = MODEL.replace(*BUG).replace(*HARMLESS).replace("return 1", "return 2")
    before = suite.file("model.py", edited).git("status", "--porcelain").stdout
    run = review(suite, "--doctest-modules", code=1, passed=4)
    assert run.edits == [("RATE", "changed"), ("ramp", "rounding")]
    assert {test for test, _ in run.moves} == {"model.wave", "test_wave", "test_timed", "test_ramp"}
    assert sum("in the fixture shared" in name for _, name in run.moves) == 1
    run.expect("no test executes\n  model.py:21 in unused", "parts that don't repeat of 1 value")
    assert suite.git("status", "--porcelain").stdout == before


def test_rounding_passes_under_xdist_widths_and_strict(suite):
    suite.file("model.py", MODEL.replace(*HARMLESS))
    flags = ("-p", "xdist", "-n", "2", "--widths=1,2", "--golden-strict")
    run = review(suite, *flags, code=0, passed=6)
    assert run.edits == [("ramp", "rounding")]
    assert {move["width"] for move in run.report["moves"]} == {1, 2}


def test_new_tests_judge_the_old_code_or_say_why_they_cannot(suite):
    suite.file("model.py", MODEL.replace(*BUG) + "def new():\n    return 1.5\n")
    suite.write("import model\ndef test_a(): model.wave(3)\ndef test_b(): model.new()", "test_b.py")
    tests = "from model import new, wave\ndef test_c(): new()\ndef test_d(): wave()\n"
    suite.write(tests + "def test_e(): assert type(new) is type(wave)", "test_c.py")
    run = review(suite, "test_b.py", "test_c.py", code=1, passed=5)
    assert {test for test, _ in run.moves} == {"test_a", "test_d"}
    run.expect("3 tests can't run to the end", "has no attribute 'new'", "cannot import name 'new'")


def test_a_new_module_stops_only_the_tests_that_use_it(project):
    project.file("pkg/__init__.py", "def old(): return 1.5\n").commit()
    project.file("pkg/fresh.py", "def new(): return 2.5\n")
    tests = "import pkg\nfrom pkg.fresh import new\n"
    tests += "@pytest.mark.parametrize('f', [pkg.old, new], ids=lambda f: f.__name__)\n"
    tests += "def test_it(f): f()\n"
    review(project.write(tests), code=0, passed=2).expect("1 same bits", "1 test can't run")


def test_a_subtest_that_the_base_lacks_shifts_no_other_value(suite):
    tests = """
    import model, unittest
    class Test(unittest.TestCase):
        def test_all(self):
            for name in ("wave", "new", "ramp"):
                with self.subTest(name):
                    self.assertLess(getattr(model, name)()[0], 9)
    """
    suite.write(tests).file("model.py", MODEL + "def new():\n    return [1.5]\n")
    review(suite, code=0).expect(" same bits\n", "1 test can't run to the end")


@pytest.mark.thorough
def test_a_value_that_depends_on_an_earlier_test_is_still_compared(suite):
    tests = """
    import model
    sizes = []
    def test_first(): sizes.append(30)
    def test_second(): model.wave(*sizes)
    """
    suite.write(tests).commit().file("model.py", MODEL.replace(*BUG))
    assert review(suite, code=1, passed=2).edits == [("RATE", "changed")]


@pytest.mark.thorough
def test_random_choices_raise_no_alarm_and_a_failing_test_keeps_its_outcome(suite):
    suite.file("coin.py", "import os\ndef toss():\n    return os.urandom(1)[0] % 2\n")
    tests = """
    import coin, model
    @pytest.mark.parametrize("n", range(12))
    def test_coin(n): coin.toss()
    def test_fails(): assert model.ramp()[0] == 0
    """
    run = review(suite.write(tests).commit(), code=1, passed=12, failed=1)
    assert not run.moves and "The review failed" not in run


def test_a_wrapper_a_lost_seed_and_a_table_that_is_computed_on_import(project):
    model = """import numpy as np
GRID = np.cumsum(np.ones(2000) * 0.1) - np.arange(2000) * 0.0999
def grid(): return GRID * 3
def draw(): return np.random.default_rng(0).random(3)
def area(): return 3.14
"""
    tests = "import model\ndef test_a():\n model.grid()\n model.draw()\n model.area()"
    project.file("model.py", model).write(tests).commit()
    model = model.replace("np.cumsum(np.ones(2000) * 0.1)", "np.arange(1, 2001) * 0.1")
    model = model.replace("rng(0)", "rng()").replace(
        "def area(): return 3.14", "area = lambda: 3.2"
    )
    run = review(project.file("model.py", model), code=1, passed=1)
    verdicts = {x["name"].partition("(")[0]: x["verdict"] for x in run.report["moves"]}
    assert verdicts.pop("grid") == verdicts.pop("the global model.GRID") == "rounding"
    assert verdicts == {"<lambda>": "changed", "draw": "undecided"}
    assert run.edits == [("area", "changed"), ("draw", "undecided"), ("GRID", "rounding")]


def test_a_review_that_compared_nothing_fails(suite):
    review(suite.write("def test_a(): assert 1"), code=1, passed=1).expect("compared nothing")


def test_a_golden_is_reviewed_and_the_pages_show_the_edit_as_text(suite):
    suite.write("import model\ndef test_a(): assert_golden(model.RATE, tol=1e-3, bitwise=False)")
    suite.record()
    suite.commit().file("model.py", MODEL.replace("0.51", "0.5100001 if '<b>' else 0"))
    for page, shown in (("r.html", "&lt;b&gt;"), ("r.md", "+ RATE = 0.5100001")):
        run = suite.run("--golden-review=main", f"--golden-report=.git/{page}", fresh=True)
        assert run.expect("the golden '#1'", passed=1).code == 1
        text = (suite.root / ".git" / page).read_text()
        assert "changed: model.py:4 in RATE" in text and shown in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--golden-review=mian"], "knows no revision 'mian'"),
        (["--golden-review= "], "its value is empty"),
        (["--golden-review=main", "--regen-goldens"], "leave out --regen-goldens"),
    ],
)
def test_bad_input_is_refused_before_any_test(suite, arguments, message):
    run = suite.run(*arguments).expect(message)
    assert run.code == 4 and "passed" not in run


def test_a_shallow_clone_and_a_suite_without_code_are_refused(project):
    project.write("def test_a(): pass").commit().commit()
    assert project.run("--golden-review=main").expect("no project code").code == 4
    project.git("clone", "--depth=1", project.root.as_uri(), "clone")
    assert project.run("clone", "--golden-review=HEAD^").expect("clone is shallow").code == 4


@pytest.mark.thorough
def test_what_a_jitted_function_returns_is_compared_although_the_test_drops_it(project):
    pytest.importorskip("jax")
    project.file("model.py", "import jax\ndef f(x): return x * 2\n")
    project.write("import jax, model\ndef test_it(): model.f(jax.numpy.ones(3) / 3)").commit()
    project.file("model.py", "import jax\n@jax.jit\ndef f(x): return x * 2.001\n")
    assert review(project, code=1, passed=1).edits == [("f", "changed")]
