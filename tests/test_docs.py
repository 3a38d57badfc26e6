"""The examples in the docs run, and do what the pages say."""

import re
import shutil
from pathlib import Path

import pytest

from pytest_numgold.runtime.rounding import portable_variables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# One small bug for each recipe.
BUGS = {
    '"vectors": vectors}': '"vectors": vectors[:, ::-1]}',
    '"scores": scores,': '"scores": scores * [1, 1, 1 + 1e-8],',
    '"labels": model.labels_,': '"labels": np.roll(model.labels_, 1),',
    "+ x @ x,": "+ x @ x + 1e-8,",
    "-9.81 *": "-9.81001 *",
    'coords={"lat": lat}': 'coords={"lat": -lat}',
    "(1.5, 1.5, 0)": "(1.5, 1.6, 0)",
    "output = model(**prompt)": "output = model(**prompt); output.logits[0, -1, 7] += 0.01",
    "do_sample=False,": "do_sample=False, repetition_penalty=1.001,",
}


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.slow
def test_the_recipes_pass_on_other_kernels_and_catch_their_bugs(project, distilgpt2):
    source = "\n\n".join(blocks("docs/recipes.md", "python"))
    project.file("test_page.py", source).record("--widths", "1,8", "--golden-strict", fresh=True)
    for old, new in BUGS.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    # The same tests with their bugs, and with a copy of the goldens.
    project.file("bugs/test_page.py", source).file("bugs/pytest.ini", "[pytest]\n")
    shutil.copytree(project.goldens, project.root / "bugs/goldens")
    flags = ("--widths", "2", "--golden-strict", "--import-mode=importlib", "-rfp")
    run = project.run(*flags, fresh=True, **portable_variables())
    run.expect(": 0 bitwise", passed=len(BUGS), failed=len(BUGS))
    assert run.text.count("FAILED bugs/") == run.text.count("\nE   AssertionError: golden")
    assert "FAILED test_page" not in run
