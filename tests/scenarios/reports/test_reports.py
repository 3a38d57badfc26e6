import json
from html.parser import HTMLParser

import pytest

from support import ARRAY_TEST

HOSTILE = "<script>alert(1)</script>"
SUITE = f"""
from pytest_numgold import trace

def test_fine():
    assert_golden(nudged(1, 1000 * knob("SHIFT") * (width() == 2)))

@pytest.mark.parametrize("text", ["{HOSTILE}"])
def test_matrix(text):
    assert_golden({{text: np.eye(50) * (1 + knob("SHIFT")), "row": np.ones(9) + knob("SHIFT")}})

def test_trace():
    with trace() as points:
        for n in range(5):
            points.add(f"layer{{n}}", np.ones(999) + knob("SHIFT") * (n > 1))
    assert_golden(points)
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [x for name, x in attributes if name in ("src", "href") and x[0] != "#"]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "-n", "2"]], ids=["serial", "xdist"])
def test_the_page(project, workers):
    project.write(SUITE).record("--widths", "1", fresh=bool(workers))
    run = project.run("--widths", "1,2", "--golden-report", "out/a.html", *workers, SHIFT=1)
    run.expect("report: ", failed=4, passed=2)

    page = Page(project.root / "out/a.html")
    assert (page.links, page.tags.count("script")) == ([], 1)
    assert page.text.index(f"test_matrix[{HOSTILE}]") < page.text.index("test_fine")
    for words in (
        *("width 2", "tolerance 2%", "failed: a constant factor", "recorded"),
        *("error by place", "error by index", "in ulps", "error by layer", "diverges is layer2"),
    ):
        assert words in page.text


def test_the_page_of_a_recording_sets_old_against_new(project):
    project.write(ARRAY_TEST).record()
    project.record("--golden-report", "a.html", SHIFT=0.5)
    text = Page(project.root / "a.html").text
    assert "moved beyond tolerance: test_it.py::test_array" in text
    assert all(words in text for words in (", old 1.", "error 0.5", "a constant offset"))


def test_json_is_proof_that_a_run_repeats(project):
    project.write(ARRAY_TEST).record("--widths", "1")
    for name in ("a.json", "b.json"):
        project.run("--widths", "1,2", "--golden-report", name)
    content = (project.root / "a.json").read_text()
    assert content == (project.root / "b.json").read_text()

    report = json.loads(content)
    assert report["report_version"] == 1
    [stored] = project.entries()["#1"]["arrays"]
    for test, (width, method) in zip(
        report["tests"], [(1, "bitwise"), (2, "tolerance")], strict=True
    ):
        [check] = test["checks"]
        assert (test["width"], check["method"], check["digests"]) == (
            width,
            method,
            {"": stored["digest"]},
        )
        assert report["environments"][check["environment"]]["device"] == "cpu"


def test_json_stays_valid_with_nan(project):
    project.write(ARRAY_TEST).record()
    project.run("--golden-report", "a.json", SHIFT="nan").expect(failed=1)
    report = json.loads((project.root / "a.json").read_text(), parse_constant=pytest.fail)
    assert report["tests"][0]["checks"][0]["differences"][0]["worst"]["actual"] == "nan"


def test_a_report_that_cannot_be_written_fails_the_run(project):
    run = project.write("def test_a(): pass").run("--golden-report", "test_it.py/a.html")
    assert run.expect("can't write the report").code == 4
