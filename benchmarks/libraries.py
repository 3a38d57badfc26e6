"""For how many moved values does a review against an older Python name the right library?

    python benchmarks/libraries.py OLD_PYTHON

The libraries of the old Python are upgraded one after another, with each after those that it
needs. A workload's cause is the step that moves it most. The review sees only the two ends.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
from scoring import HERE

LIBRARIES = ("scipy", "numpy", "scikit-learn", "statsmodels", "scikit-image", "pyscf", "pandas")
VARIABLES = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
TESTS = """import pytest
from library_workloads import WORKLOADS

@pytest.mark.parametrize("name", WORKLOADS)
def test(name):
    WORKLOADS[name][0](False)
"""
RESULTS = """import pickle, sys
import numpy as np
from library_workloads import WORKLOADS

def numbers(result):
    arrays = {key: np.ravel(value) for key, value in result.items()}
    return {key: (x + 0j).tolist() for key, x in arrays.items() if x.dtype.kind in "fciub"}

results = {name: numbers(run(False)) for name, (run, _) in WORKLOADS.items()}
pickle.dump(results, open("results", "wb"))
"""


def results(python, folder, newer):
    variables = VARIABLES | {"PYTHONPATH": os.pathsep.join(map(str, newer))}
    subprocess.run([python, "-W", "ignore", "-c", RESULTS], cwd=folder, env=variables, check=True)
    return pickle.loads((folder / "results").read_bytes())


def distance(old, new):
    pairs = [(np.array(old[key]), np.array(new[key])) for key in old.keys() & new.keys()]
    moves = (abs(a - b).max() / (abs(a).max() or 1) if a.shape == b.shape else 1 for a, b in pairs)
    return max(moves)


def moves_by_library(python, folder):
    """By workload: how far each upgrade moves it."""
    before, newer, moves = results(python, folder, []), [], {}
    for library in LIBRARIES:
        newer.append(folder / "newer" / library)
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
        wanted = [f"{library}=={version(library)}", "narwhals"]
        subprocess.run([*pip, "-t", newer[-1], *wanted], check=True)
        after = results(python, folder, newer)
        for name in after:
            moves.setdefault(name, {})[library] = distance(before[name], after[name])
        before = after
    return moves


def named_by_review(python, folder):
    command = [sys.executable, "-m", "pytest", "-qq", "-pnumgold", "--disable-warnings"]
    command += ["test_it.py", f"--golden-review={python}", "--golden-report=r.json"]
    subprocess.run(command, cwd=folder, env=VARIABLES, stdout=sys.stderr)
    report = json.loads((folder / "r.json").read_text())
    named = {move["test"]: [] for move in report["moves"]}
    for edit in report["edits"]:
        libraries = [library.split()[0] for library in edit["library"].split(", ")]
        named |= dict.fromkeys(edit["tests"], libraries)
    return {test.partition("[")[2][:-1]: libraries for test, libraries in named.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, python = Path(scratch), Path(sys.argv[1]).absolute()
        shutil.copy(HERE / "library_workloads.py", folder)
        (folder / "test_it.py").write_text(TESTS)
        named, moves = named_by_review(python, folder), moves_by_library(python, folder)
    causes = {name: max(moves[name], key=moves[name].get) for name in named}
    for name, libraries in named.items():
        cause = causes[name]
        print(f"{name}: calls {libraries}; moved most by {cause}, {moves[name][cause]:.0e}")
    lines = sum(map(bool, named.values()))
    direct = sum(causes[name] in libraries for name, libraries in named.items())
    print(f"{len(named)} moved: {lines} have a line, and {direct} of the lines call the cause")
