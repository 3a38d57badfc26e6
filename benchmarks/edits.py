"""Plants edits in a small transformer and two NumPy programs, and scores `--golden-explain`.

    python benchmarks/edits.py [alone] [hidden] [growth] [--only WORD]

Every case is a real pytest run in a git repository. A wrong verdict makes it exit with 1.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

BY_HAND = """scores = query @ key.transpose(-1, -2) / math.sqrt(WIDTH // HEADS)
        scores = scores.masked_fill(torch.ones(length, length).tril() == 0, -math.inf)
        mixed = scores.softmax(-1) @ value"""
# By program and kind: the text to replace, and what replaces it.
EDITS = {
    "transformer": {
        "bug": [
            ("F.gelu(self.up(x))", 'F.gelu(self.up(x), approximate="tanh")'),
            ("EPSILON = 1e-5", "EPSILON = 1e-6"),
            ("is_causal=True", "is_causal=False"),
            ("(step + 1) / WARM_UP", "step / WARM_UP"),
            ("weight_decay=0.1", "weight_decay=0.101"),
            ("parameters(), 1.0)", "parameters(), 1.01)"),
            ("nn.Dropout(0.1)", "nn.Dropout(0.1001)"),
        ],
        "harmless": [
            ("/ torch.sqrt(variance + EPSILON)", "* torch.rsqrt(variance + EPSILON)"),
            ("mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)", BY_HAND),
            ("/ math.sqrt(2)", "* math.sqrt(0.5)"),
            (
                "F.cross_entropy(logits.flatten(0, 1), targets.flatten())",
                "(logits.logsumexp(-1) - logits.gather(-1, targets[..., None])[..., 0]).mean()",
            ),
            ("betas=(0.9, 0.95)", "betas=(0.9, 0.95), fused=True"),
        ],
        "unstable": [
            (
                "(x - mean).square().mean(-1, keepdim=True)",
                "(x + 300).square().mean(-1, keepdim=True) - (mean + 300).square()",
            ),
        ],
    },
    "solver": {
        "bug": [
            ("DIFFUSION = 0.51", "DIFFUSION = 0.52"),
            ("second[-1, -1] = -1", "second[-1, -1] = -1 - 1e-9"),
            ("u / 2.3", "u / 2.300000001"),
            ("range(200)", "range(201)"),
            ("np.exp(-40 *", "np.exp(-40.00001 *"),
        ],
        "harmless": [
            ("STEP * (reaction(u) + source(x))", "STEP * reaction(u) + STEP * source(x)"),
            ("3 * u * (1 - u / 2.3)", "3 * u - 3 * u * u / 2.3"),
            ("np.linalg.solve(matrix, right)", "np.linalg.inv(matrix) @ right"),
            ("np.exp(-40 * (x - 0.4) ** 2)", "np.exp(-40 * x * x + 32 * x - 6.4)"),
        ],
        "unstable": [
            ("np.expm1(1e-7 * x)", "(np.exp(1e-7 * x) - 1)"),
            ("(x - 0.4)", "(x - np.float32(0.4))"),
        ],
    },
    "filters": {
        "bug": [
            ("9.81e-4", "9.82e-4"),
            ("np.float32(2.5)", "np.float32(2.505)"),
            ("np.float32(0.3)", "np.float32(0.301)"),
            ("step * STEP)", "(step + 1) * STEP)"),
        ],
        "harmless": [
            ("frequencies() ** 2 * position", "frequencies() * (frequencies() * position)"),
            ("GAIN * (1 + position)", "(GAIN + GAIN * position)"),
            ("- DAMPING * velocity - spring", "- (DAMPING * velocity + spring)"),
        ],
        "unstable": [("np.log1p(power", "np.log(1 + power")],
    },
}
VERDICTS = {"bug": "changed", "harmless": "rounding", "unstable": "less accurate"}
TEST = """import {0}
import idle
from pytest_numgold import assert_golden

def test_it():
    idle.run_all()
    assert_golden({0}.result())
"""


def idle(count, edited):
    """Functions that the test runs, and whose edits do nothing."""
    functions = (f"def f{n}():\n    return {n + (n < edited)}\n\n" for n in range(count))
    return "".join(functions) + "def run_all():\n" + "".join(f"    f{n}()\n" for n in range(count))


class Project:
    def __init__(self, scratch, program):
        self.root, self.file = Path(tempfile.mkdtemp(dir=scratch)), f"{program}.py"
        self.source = (Path(__file__).with_name("edits_project") / self.file).read_text()
        (self.root / "test_it.py").write_text(TEST.format(program))
        (self.root / "pytest.ini").write_text("[pytest]\ngolden_widths = 1\n")
        (self.root / ".gitignore").write_text("__pycache__\n.pytest_cache\nreport.json\n")
        (self.root / "conftest.py").write_text(
            "import os\nwith open(os.environ['RUNS'], 'a') as runs: runs.write('x')\n"
        )
        self.edit([], 0)
        self.pytest("--regen-goldens")
        for command in ("init -q", "add -A", "commit -qm first"):
            identity = ["-c", "user.name=x", "-c", "user.email=x@example.invalid"]
            subprocess.run(["git", *identity, *command.split()], cwd=self.root, check=True)
        self.plain = min(self.pytest()[0] for _ in range(3))

    def edit(self, edits, idle_edits):
        """Returns the line of each."""
        source = self.source
        for old, new in edits:
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        (self.root / self.file).write_text(source)
        (self.root / "idle.py").write_text(idle(150, idle_edits))
        shutil.rmtree(self.root / "__pycache__", ignore_errors=True)
        return [source[: source.index(new)].count("\n") + 1 for _, new in edits]

    def pytest(self, *flags):
        """Its seconds, and how many processes ran the test."""
        # What a rerun writes is undone, except in a cache.
        runs = self.root.parent / "__pycache__" / "runs"
        runs.parent.mkdir(exist_ok=True)
        runs.write_text("")
        variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-m", "pytest", "-p", "numgold", "--tb=no", *flags]
        began = time.perf_counter()
        done = subprocess.run(
            command,
            cwd=self.root,
            env=os.environ | variables | {"RUNS": str(runs)},
            capture_output=True,
            text=True,
        )
        assert done.returncode in (0, 1) and not done.stderr, done.stdout + done.stderr
        return time.perf_counter() - began, len(runs.read_text())

    def explain(self, edits, idle_edits=0):
        """For each edit the verdict within 3 lines of it, or None. Then the cost."""
        lines = self.edit(edits, idle_edits)
        seconds, runs = self.pytest("--golden-explain", "--golden-report=report.json")
        named = json.loads((self.root / "report.json").read_text())["edits"]
        assert all(edit["file"] == self.file for edit in named), named
        found = []
        for line in lines:
            near = [x for x in named if x["lines"][0] <= line <= x["lines"][1] <= line + 3]
            found.append(near[0] if near else None)
        return found, seconds / self.plain, runs


def tally(counts, kind, edit, found):
    verdict = found["verdict"] if found else "not named"
    counts[kind][verdict] += 1
    if verdict != VERDICTS[kind]:
        print(f"  {kind} {edit[1]!r}: {verdict}: {found and found['evidence']}", flush=True)


def alone(projects, counts):
    for program, project in projects.items():
        for kind, edits in EDITS[program].items():
            for edit in edits:
                tally(counts, kind, edit, project.explain([edit])[0][0])


def hidden(projects, counts):
    """Each bug or unstable edit among the harmless ones, and idle ones up to 15."""
    for program, project in projects.items():
        costs = []
        for kind in ("bug", "unstable"):
            for edit in EDITS[program][kind]:
                others = [
                    x for x in EDITS[program]["harmless"] if not share_a_line(project, x, edit)
                ]
                found, *cost = project.explain([edit, *others], 14 - len(others))
                costs.append(cost)
                for each, named in zip([edit, *others], found, strict=True):
                    tally(counts, kind if each is edit else "harmless", each, named)
        ratios, runs = zip(*costs, strict=True)
        print(
            f"  {program}: {min(ratios):.1f} to {max(ratios):.1f} times a plain run of "
            f"{project.plain:.1f} s, in {min(runs)} to {max(runs)} runs"
        )


def share_a_line(project, first, second):
    return any(first[0] in line and second[0] in line for line in project.source.splitlines())


def growth(projects, counts):
    edit = EDITS["solver"]["bug"][0]
    for count in (0, 14, 149):
        [found], ratio, runs = projects["solver"].explain([edit], count)
        tally(counts, "bug", edit, found)
        print(f"  1 bug in {count + 1} edits: {runs} runs, {ratio:.1f} times a plain one")


def main():
    parts = {part.__name__: part for part in (alone, hidden, growth)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--only", choices=list(EDITS))
    options, is_right = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        projects = {x: Project(scratch, x) for x in EDITS if options.only in (None, x)}
        for name in options.parts:
            print(name, flush=True)
            counts = {kind: Counter() for kind in VERDICTS}
            parts[name](projects, counts)
            print(
                *(f"  {kind}: {dict(x)}" for kind, x in counts.items() if x), sep="\n", flush=True
            )
            is_right &= not (
                {"rounding", "not named"} & {*counts["bug"]} or counts["harmless"]["changed"]
            )
    return not is_right


if __name__ == "__main__":
    sys.exit(main())
