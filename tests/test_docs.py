"""The examples in the docs run, and do what the pages say."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pytest_numgold.runtime.rounding import portable_variables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("C*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
# One small bug for each recipe.
BUGS = {
    '"vectors": vectors}': '"vectors": vectors[:, ::-1]}',
    '"scores": scores}': '"scores": scores * [1, 1, 1 + 1e-8]}',
    '"labels": model.labels_,': '"labels": np.roll(model.labels_, 1),',
    "+ x @ x,": "+ x @ x + 1e-8,",
    "-9.81 *": "-9.81001 *",
    'coords={"lat": lat}': 'coords={"lat": -lat}',
    "(1.5, 1.5, 0)": "(1.5, 1.6, 0)",
    "-1 / 7)": "-1 / 7.00001)",
    "1008)[None])": "1008)[None]); output.logits[0, -1, 7] += 0.01",
}


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.slow
@pytest.mark.thorough
def test_the_recipes_pass_on_other_kernels_and_catch_their_bugs(project, distilgpt2):
    source = "\n\n".join(blocks("docs/values.md", "python"))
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


@pytest.fixture
def shell(project, monkeypatch):
    """Runs commands as a user would type them, in a new repository."""
    project.git("init", "-b", "main")
    project.file(".git/info/exclude", ".pytest_cache\n__pycache__\n*.bak\n*.html\nsummary.md\n")
    for name, value in (("user.name", "test"), ("user.email", "test@example.invalid")):
        project.git("config", name, value)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def run(commands, **variables):
        variables["PYTEST_ADDOPTS"] = "-p numgold --tb=short"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(["bash", "-ec", commands], env=os.environ | variables, **options)

    return run


def is_shown(line, output):
    return re.search(".*".join(map(re.escape, line.split("..."))), output)


def write_files(project, page):
    for block in blocks(page, "python") + blocks(page, "ini"):
        project.file(block.partition("\n")[0].removeprefix("# "), block)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_commands_of_a_page_print_what_it_shows(project, shell, page):
    write_files(project, page)
    if page == "README.md":
        project.without_settings().record("test_model.py", "--widths", "1,8", fresh=True)
        project.commit()
        shutil.rmtree(project.goldens)
    steps = re.findall(r"^\$ (.*)\n((?:[^$\n].*\n)*)", "\n".join(blocks(page, "console")), re.M)
    assert len(steps) > 3
    for command, shown in steps:
        done = shell(command)
        fails = re.search("failed the|moved the bits|^changed:", shown)
        assert done.returncode == bool(fails), done.stdout
        for line in shown.replace("0.44", "...").splitlines():  # a ratio depends on the kernel
            assert is_shown(line, done.stdout), done.stdout


@pytest.fixture
def history(project, shell):
    """The tutorial's project, recorded on another machine. Returns the commits, oldest first."""
    write_files(project, "docs/tutorial.md")
    project.ini("").record("--widths", "5", fresh=True)
    source, commits = (project.root / "heat.py").read_text(), []
    moved = source.replace("field + rate * (around - 4 * field)", "0.2 * field + rate * around")
    for number, text in enumerate([source, moved, moved]):
        project.file("heat.py", text + "#" * number).commit()
        commits.append(project.git("rev-parse", "HEAD").stdout.strip())
    return commits


def step(name):
    steps = yaml.safe_load("".join(blocks("docs/upkeep.md", "yaml")))["jobs"]["test"]["steps"]
    return next(step["run"] for step in steps if step.get("name") == name)


@pytest.mark.slow
def test_the_review_step_publishes_what_moves_an_example_script(project, shell):
    write_files(project, "docs/comparing.md")
    project.ini("pythonpath = .").file("examples/plot.py", "import model\nprint(model.rate(2))")
    for rate in (0.51, 0.52):
        project.file("model.py", f"def rate(x): return {rate} * x").commit()
    assert shell(step("Review"), BASE="HEAD^", GITHUB_STEP_SUMMARY="summary.md").returncode == 1
    summary = (project.root / "summary.md").read_text()
    assert "Changed results" in summary and "0.52 * x" in summary and "examples/plot.py" in summary


def test_the_workflow_finds_a_base_for_every_event(project, shell, tmp_path):
    def commit(message):
        project.git("commit", "--allow-empty", "-m", message)
        return project.git("rev-parse", "HEAD").stdout.strip()

    def base(before):
        clone = tmp_path / f"clone{len(list(tmp_path.iterdir()))}"
        commands = f"git clone -q {project.root.as_uri()} {clone}; cd {clone}\n"
        done = shell(commands + step("Find the base"), BEFORE=before, GITHUB_ENV="env")
        assert done.returncode == 0, done.stdout
        return (clone / "env").read_text().strip().removeprefix("BASE=")

    first = commit("first")
    assert base("0" * 40) == first  # a first push of one commit
    second, third, replaced = map(commit, ["second", "third", "replaced"])
    assert base("0" * 40) == base("HEAD^") == third  # a first push of several, and a pull request
    assert base(first) == first  # a push of several commits, and a merge queue
    project.git("reset", "--hard", second)
    forced, _ = map(commit, ["forced", "more"])
    assert base(replaced) == second
    assert base("1" * 40) == forced  # the server has dropped the old commit


@pytest.mark.slow
def test_the_readme_shows_the_review_of_the_example_branch(shell):
    done = shell(shlex.join([str(ROOT / "tests/examples/branch/review"), sys.executable]))
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout
    # The commit and the last bits differ.
    shown = re.sub(r"\(\w{8}\)|[\d.]+e-16", "...", blocks("README.md", "text")[0])
    for line in shown.splitlines():
        assert is_shown(line, done.stdout), done.stdout


@pytest.mark.slow
def test_the_workflow_fails_on_moved_bits_and_passes_otherwise(project, shell, history):
    check = step("Check the goldens")
    done = shell(check, BASE="HEAD^", GITHUB_STEP_SUMMARY="summary.md")
    assert done.returncode == 0 and "1 bitwise against" in done.stdout
    assert (project.root / "summary.md").read_text()
    done = shell(check, BASE=history[0], GITHUB_STEP_SUMMARY="summary.md")
    assert done.returncode == 1 and "the code moved the bits" in done.stdout


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_the_workflow():
    subprocess.run(
        ["actionlint", "-"], input="".join(blocks("docs/upkeep.md", "yaml")), text=True, check=True
    )


@pytest.mark.slow
@pytest.mark.thorough
def test_the_examples_of_divergence_run(project, distilgpt2):
    project.file("test_page.py", "\n\n".join(blocks("docs/divergence.md", "python")))
    run = project.run("--regen-goldens", "--widths", "1", fresh=True)
    # Whether the batch size matters is up to the processor's kernels.
    differs = "is the first operator whose result depends on the batch" in run
    run.expect(passed=6 - differs, failed=differs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
