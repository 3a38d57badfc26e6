"""Large changes, in the terminal and in Markdown."""

import pytest

from support import MACHINE_HOOK

pytestmark = pytest.mark.slow


MANY = """
NEW = knob("NEW")

@pytest.mark.parametrize("n", range(int(knob("COUNT", 100))))
def test_noise(n):
    assert_golden(nudged(np.linspace(1, 2, 40) + n, NEW * (1 + (n == 57))))

def test_real():
    assert_golden(np.linspace(1, 2, 40) * (1 + NEW))
"""


def test_totals_then_real_changes_then_rounding_as_one_group(project):
    project.write(MANY).record()
    recording = project.commit().record(NEW=1).text.partition("in goldens: ")[2]
    for text in (recording, project.numgold("diff")[1], project.numgold("diff", "--markdown")[1]):
        assert "1 moved beyond tolerance, 100 moved within tolerance" in text.partition("\n")[0]
        parts = (
            "test_real",
            "100 moved within tolerance: other bits",
            "test_noise[57]",
            "97 more",
        )
        places = [text.index(part) for part in parts]
        assert places == sorted(places) and len(text.splitlines()) < 25
    assert project.numgold("diff", "-v")[1].count("test_noise") == 100


def test_markdown_fits_a_comment(project):
    project.write("""
        @pytest.mark.parametrize("n", range(200), ids=lambda n: f"{n}{'x' * 500}")
        def test_wide(n):
            x = np.linspace(1, 2, 40)
            changes = [x * 2, x + 1, -x, x[::-1], x[:9], x * x, nudged(x)]
            changes.append(x.astype("f4") + x * 0)
            value = changes[n % 8] if knob("NEW") else x
            assert_golden({letter * 500: value for letter in "abcdef"})
    """).record()
    project.commit().record(NEW=1)
    text = project.numgold("diff", "--markdown")[1]
    assert len(text) < 65_536 and "to fit a comment" in text


@pytest.mark.parametrize("form", ["md", "html"])
def test_what_an_upgrade_changes(project, form):
    hook = (
        "import os\ndef pytest_numgold_environment(config): return {'lib.version': os.environ['V']}"
    )
    project.file("conftest.py", hook).write(MANY.replace("(1 + NEW)", "1")).record(V="1.0")
    before = project.stored()
    run = project.run("--golden-report", f"r.{form}", V="2.0", NEW=1)
    run.expect("changed since the recording: project.lib 1.0 -> 2.0", passed=101)
    text = (project.root / f"r.{form}").read_text()
    assert text.index("project.lib") < text.index("101 checks") < text.index("test_noise[57]")
    assert text.index("test_noise[") == text.index("test_noise[57]") and project.stored() == before


def test_a_second_machine_adds_one_line_for_each_width(project):
    project.file("conftest.py", MACHINE_HOOK).write(MANY).record("--widths", "1,2", COUNT=1)
    project.commit().run("--add-goldens", "--widths", "1,2", MACHINE="b", COUNT=1).expect(passed=4)
    counts = [line.split()[:2] for line in project.git("diff", "--numstat").stdout.splitlines()]
    assert counts == [["2", "0"]] * 2
