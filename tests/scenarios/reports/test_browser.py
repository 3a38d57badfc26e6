"""The HTML page in real Chromium."""

import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]

SUITE = """
from pytest_numgold import trace
NEW = knob("NEW")

@pytest.mark.parametrize("n", range(int(knob("COUNT"))))
def test_many(n):
    assert_golden(nudged(1.5, NEW * (n == 77) * (width() - 1) * 9000))

def test_a_matrix_with_a_rather_long_name_and_one_nan():
    x = np.ones((40, 40))
    x[:, 30:] += NEW * np.geomspace(1e-13, 1e-3, 10)
    x[3, 3] = np.nan if NEW else 1
    assert_golden(x)

def test_curve():
    assert_golden(np.linspace(1, 2, 500) + NEW * np.geomspace(1e-15, 1e-6, 500))

def test_scalar():
    assert_golden(1.5 + NEW)

def test_shape():
    assert_golden(np.ones(5 + int(NEW)))

def test_trace():
    with trace() as points:
        for n in range(8):
            error = NEW * (n > 3) * 10.0 ** (n - 16)
            points.add(f"blocks.{n}.attention", np.linspace(1, 2, 99) + error)
    assert_golden(points)
"""


def look(page, width, scheme):
    """A frame gives the page a width below the least that a headless window has."""
    script = Path(__file__).with_name("look.js").read_text()
    wrapper = page.with_name("wrapper.html")
    page.with_name("elsewhere.html").write_text("another page")
    wrapper.write_text(
        f'<iframe src="{page.name}" style="width: {width}px; height: 800px; border: 0; '
        f'color-scheme: {scheme}"></iframe><script>{script}</script>'
    )
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files"]
    options += ["--disable-background-networking", f"--user-data-dir={page.parent / 'profile'}"]
    options += ["--virtual-time-budget=20000"]  # which lets the frame go back and forth
    done = subprocess.run(
        [CHROMIUM, *options, "--dump-dom", wrapper.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    return json.loads(html.unescape(re.search(r"<output>(\{.*)</output>", done.stdout)[1]))


def assert_readable(seen, width, scheme):
    assert seen["pageWidth"] <= width and seen["narrowestName"] > 200
    assert seen["leastContrast"] >= 4.5 and seen["isDark"] == (scheme == "dark")
    assert seen["clippedLabels"] == [] and seen["brokenLinks"] == 0


LOOKS = [(390, "light"), (390, "dark"), (1280, "light"), (1280, "dark")]


@pytest.mark.thorough
def test_a_run_of_2000_tests(project):
    project.write(SUITE).record("--widths", "1", "-q", COUNT=1995, fresh=True)
    run = project.run(
        "--widths", "1,2", "-q", "--golden-report=r.html", COUNT=1995, NEW=1, fresh=True
    )
    run.expect(passed=3990, failed=10)
    for width, scheme in LOOKS:
        seen = look(project.root / "r.html", width, scheme)
        assert_readable(seen, width, scheme)
        assert len(seen["linksOnFirstScreen"]) == 5 and seen["linksOpenTheirCards"]
        assert seen["filters"] == {
            "passed": 1995,
            "failed": 5,
            "pasted": 1,
            "verbose": 1,
            "xdist": 1,
            "nothing": [0, True],
            "cleared": [2000, False],
        }
    many = [f"test_it.py::test_many[{n}]" for n in (77, *range(12))]
    assert seen["rows"][5:18] == many
    for words in (
        *("Golden check", "The working tree", "failed: other shapes, dtypes or keys", "width 1, 2"),
        *("Why checks were by tolerance", "Closest to their limit", "Next: `pytest --lf"),
    ):
        assert words in seen["text"]
    cards = seen["cards"]
    assert cards["test_scalar"]["charts"] == cards["test_shape"]["charts"] == 0
    assert {"index", "499", "tolerance"} <= {*cards["test_curve"]["labels"]}
    assert (
        "strongest colour is 0.001"
        in cards["test_a_matrix_with_a_rather_long_name_and_one_nan"]["text"]
    )
    assert re.search(r"blocks.3.attention\s*same bits", cards["test_trace"]["text"])
    assert "blocks.0" not in cards["test_trace"]["text"] and not seen["hasInnerScroll"]


def test_mixed_changes(project):
    project.write(SUITE + "def test_old(): assert_golden(7)").record("--widths", "2", COUNT=100)
    source = SUITE.replace("(n == 77) * (width() - 1) * 9000", "1").replace(
        "test_shape", "test_form"
    )
    source = source.replace("np.nan", "9")
    source = source.replace("assert_golden(1.5 + NEW)", "assert_golden(1.5, tol=0.1)")
    project.commit().write(source + "def test_new(): assert_golden(7)")
    project.record("--widths", "2", "--prune-goldens", COUNT=100, NEW=1)
    assert project.numgold("diff", "main", "--html", "d.html")[0] == 0
    for width, scheme in LOOKS[1:3]:
        seen = look(project.root / "d.html", width, scheme)
        assert_readable(seen, width, scheme)
        first, *_, last = seen["linksOnFirstScreen"]
        assert "moved beyond tolerance" in first and "100 moved within tolerance" in last
        kinds = ("moved beyond tolerance", "weakened", "moved within tolerance")
        assert len({seen["borders"][kind] for kind in kinds}) == 3
    assert "Weaker: the tolerance of #1 was default" in seen["text"]
    assert re.search(r"From main \(\w{8}\) to the working tree", seen["text"])


RAISING = """
import model

@pytest.mark.parametrize("n", range(110))
def test_raising(n):
    model.check(n, knob("NEW"))

@pytest.mark.parametrize("n", range(10))
def test_numeric(n):
    assert_golden(np.linspace(1, 2, 500) + knob("NEW") * np.geomspace(1e-15, 1e-6, 500))

def test_long():
    x = np.ones(12_000_000, np.int8)
    x[-1] += int(knob("NEW"))
    assert_golden(x)

def test_tall():
    x = np.ones((2_000_000, 5), np.int8)
    x[-1] += int(knob("NEW"))
    assert_golden(x)
"""
CHECK = """
def check(n, is_new):
    if is_new:
        raise ValueError(f"the residual {n / 7:.3g} is too large\\nafter {n} steps")
"""


def test_tests_that_raise_bury_no_numeric_failure(project):
    project.file("model.py", CHECK).write(SUITE + RAISING).record("-q", COUNT=0)
    project.run("-q", "--tb=no", "--golden-report=r.html", COUNT=0, NEW=1).expect(
        skipped=1, failed=127
    )
    for width, scheme in LOOKS[1:3]:
        seen = look(project.root / "r.html", width, scheme)
        assert_readable(seen, width, scheme)
    assert len(seen["linksOnFirstScreen"]) == 18 and seen["linksOpenTheirCards"]
    assert "110 tests, such as test_it.py::test_raising[0]" in seen["linksOnFirstScreen"]
    assert seen["cards"]["test_numeric"]["charts"] == seen["cards"]["test_tall"]["charts"] == 2
    assert re.search(
        r"model.py:\d\s+ValueError: the residual 0.286 is too large\nafter 2 steps",
        seen["cards"]["test_raising raises"]["text"],
    )
    assert "None" not in seen["text"]
    assert seen["rowsAfterBack"] == 1 and seen["addressOpensItsCard"]
    assert [seen["filters"][x] for x in ("nothing", "cleared")] == [[0, True], [127, False]]


def test_a_card_links_to_its_finding(project):
    project.file("model.py", "def f(x): return x * 2")
    project.write("import model\ndef test_a(): assert_golden(model.f(np.arange(9.0)))").record()
    project.commit().file("model.py", "def f(x): return x * 2.01")
    run = project.run("--golden-explain", "--golden-report=r.html").expect(failed=1)
    seen = look(project.root / "r.html", *LOOKS[2])
    assert_readable(seen, *LOOKS[2])
    card = seen["cards"]["test_a"]["text"]
    assert "Explained: '#1': the code moved it" in card
    assert "--golden-explain" not in card + run.text.partition("FAILURES")[2]
