"""The time and memory of `--golden-review`, as ratios to a plain run of the same tests.

    python benchmarks/review.py FOLDER [real] [growth] [calls] [compiled]

FOLDER holds the source releases of pvlib and TensorLy, which `make bench-review` downloads.
"""

import ast
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

# Of each: its tests, the file that gets 14 edits which do nothing, and one edit that moves values.
PVLIB = "irradiance iam tracking shading atmosphere temperature snow soiling tools inverter"
SUITES = {
    "pvlib": (
        [f"tests/test_{name}.py" for name in PVLIB.split()],
        "pvlib/irradiance.py",
        ("pvlib/tools.py", "np.cos(np.radians(angle))", "np.cos(np.radians(angle * 1.000000001))"),
    ),
    "tensorly": (
        ["tensorly/tenalg", "tensorly/metrics", "tensorly/solvers", "tensorly/tests"],
        "tensorly/cp_tensor.py",
        ("tensorly/tenalg/core_tenalg/_khatri_rao.py", "res * m\n", "res * m * (1 + 1e-9)\n"),
    ),
}
MODEL = (
    "import numpy as np\ndef field(n): return np.full(10_000, n / 3)\ndef step(x): return x * 0.9"
)
MANY = """import model, pytest
@pytest.mark.parametrize("n", range({}))
def test(n): model.field(n)
"""
CALLS = """import model
def test():
    for n in range(1_000_000):
        model.step(n)
"""
BUILD = "cc -shared -fPIC model.c -o libmodel.so"
COMPILED = {
    ".gitignore": "*.so\n",
    "pytest.ini": f"[pytest]\ngolden_build = {BUILD}\n",
    "model.c": "int idle = 1; int twice(int n) { return n + n; }",
    "model.py": "import ctypes\nIDLE = 1\nC = ctypes.CDLL('./libmodel.so')\n"
    "def field(n): return C.twice(n) / 3\n",
    "test_it.py": MANY.format(100),
}


def commit(folder):
    identity = ("-c", "user.name=bench", "-c", "user.email=bench@example.invalid")
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "base"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)


def run(folder, *arguments):
    """Its seconds, the peak MiB of its largest process, and its output."""
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-pnumgold",
        "-ppytest_mock",
        "--tb=no",
        *arguments,
    ]
    start = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True
    )
    output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss / 1024, output


def compare(title, folder, *arguments, rounds=1):
    flags = [arguments, ("--golden-review=HEAD", *arguments)]
    runs = [[run(folder, *each) for each in flags] for _ in range(rounds)]
    plain, review = map(min, zip(*runs, strict=True))
    assert " against HEAD" in review[2], review[2]
    print(
        f"{title}: {plain[0]:.1f} s plain, {review[0] / plain[0]:.2f} times that with a review; "
        f"{plain[1]:.0f} MiB and {review[1]:.0f} MiB"
    )
    for line in re.findall(r"^(?:.* against .*|changed: .*|\d+ (?:pass|fail).*)", review[2], re.M):
        print(f"    {line}", flush=True)


def add_idle_edits(file, count):
    tree = ast.parse(file.read_text())
    for function in [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)][:count]:
        function.body.insert(bool(ast.get_docstring(function)), ast.parse("idle = 0").body[0])
    file.write_text(ast.unparse(tree))


def real(scratch):
    for name, (tests, idle, (file, old, new)) in SUITES.items():
        with tarfile.open(next(Path(sys.argv[1]).glob(f"{name}-*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        commit(folder := next(scratch.glob(f"{name}-*")))
        arguments = [*tests, "-k", "not numba"]
        run(folder, "--collect-only", *arguments)  # compiles the modules
        compare(f"{name}, no edit", folder, *arguments, rounds=3)
        add_idle_edits(folder / idle, 14)
        (folder / file).write_text((folder / file).read_text().replace(old, new, 1))
        compare(f"{name}, 15 edits", folder, *arguments)


def invented(folder, title, tests):
    folder.mkdir()
    (folder / "model.py").write_text(MODEL)
    (folder / "test_it.py").write_text(tests)
    commit(folder)
    compare(title, folder)


def growth(scratch):
    for count in (2000, 20_000):
        invented(scratch / str(count), f"{count:,} tests of 78 KiB", MANY.format(count))


def calls(scratch):
    invented(scratch / "calls", "a million calls", CALLS)


def compiled(scratch):
    """The same harmless edit, in Python and in C. The first round makes the build that is kept."""
    for language in ("py", "c"):
        (folder := scratch / language).mkdir()
        for name, text in COMPILED.items():
            (folder / name).write_text(text)
        commit(folder)
        (folder / f"model.{language}").write_text(COMPILED[f"model.{language}"].replace("1", "2"))
        subprocess.run(BUILD, shell=True, cwd=folder, check=True)
        compare(f"an edit of model.{language}", folder, rounds=5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in (real, growth, calls, compiled):
            if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
                part(Path(scratch))
