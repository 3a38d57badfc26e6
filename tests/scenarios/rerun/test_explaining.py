import json

import pytest

from support import thorough

pytestmark = pytest.mark.slow


SOURCE = """
import torch

TERMS = torch.from_numpy(np.random.default_rng(0).standard_normal(10**6, "f4"))

def test_operator():
    assert_golden(torch.stack([TERMS[start:].sum() for start in range(8)]))

def test_line():
    x = np.linspace(1, 2, 50)
    x *= 1 + 1e-15 * width()
    assert_golden(x + knob("BUG"))

def test_steady():
    assert_golden(TERMS[:5] * 2)
"""
WIDTHS = ("--widths", "1,8")


@pytest.mark.parametrize("workers", [(), *thorough(("-p", "xdist", "-n", "2"))])
def test_it_explains_passing_and_failing_tests_and_changes_nothing(project, workers):
    project.write(SOURCE).record(*WIDTHS, fresh=True)
    stored = project.stored()
    options = ("--golden-explain", "--golden-report=report.json", *workers)
    project.run(*WIDTHS, *options, BUG=1, fresh=True).expect(
        "explained test_it.py::test_operator",
        "depends on the thread width",
        "is the first line whose result differs: between widths 1 and 8",
        "x *= 1 + 1e-15 * width()",
        "nothing to explain in 1 test: 1 operator call",
        passed=4,
        failed=2,
    )
    assert project.stored() == stored
    tests = json.loads((project.root / "report.json").read_text())["tests"]
    findings = [x for test in tests for each in test["explanations"] for x in each["findings"]]
    assert [(x["operator"], x["site"]["line"]["file"]) for x in findings] == [
        (None, "test_it.py"),
        ("aten.sum", "test_it.py"),
    ]


VARYING = """
from pytest_numgold import assert_reproducible

def draw():
    noise = np.random.default_rng().random(3)
    return noise * 2

def test_varies():
    with pytest.raises(AssertionError, match="first line whose result differs"):
        assert_reproducible(draw)
    print("covered")

def test_golden():
    assert_golden(draw())
"""


def test_a_failure_suggests_it_and_a_report_holds_the_findings(project):
    project.write(VARYING).run(
        "--regen-goldens", "--golden-repeat=2", "--golden-report=r.html"
    ).expect("--golden-explain", passed=1, failed=1)
    assert "noise = np.random.default_rng().random(3)" in (project.root / "r.html").read_text()


def test_coverage_goes_on_after_a_search(project):
    options = ("-p", "pytest_cov", "--cov=.", "--cov-report=json", "-k", "varies")
    project.write(VARYING).run(*options, fresh=True).expect(passed=1, deselected=1)
    measured = json.loads((project.root / "coverage.json").read_text())["files"]["test_it.py"]
    lines = (project.root / "test_it.py").read_text().splitlines()
    assert lines.index('    print("covered")') + 1 in measured["executed_lines"]
