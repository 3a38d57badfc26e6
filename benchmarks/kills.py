"""Kill 100 recordings at random moments, and check that no golden is ever half written.

Half of the kills fall anywhere in the run. The other half fall in its end, where it commits.
"""

import contextlib
import io
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from pytest_numgold import load_golden
from pytest_numgold.cli import main as numgold

KILLS, TESTS = 100, 12
SOURCE = f"""
import os, pathlib, numpy as np, pytest
from pytest_numgold import assert_golden

@pytest.mark.parametrize("n", range({TESTS}))
def test_it(n):
    for size in (1, 1000, 200_000 + n):
        assert_golden(np.full(size, float(os.environ["VALUE"])))
    if n == {TESTS - 1}:
        pathlib.Path("committing").touch()
"""


def start(folder, value):
    (folder / "committing").unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-p", "numgold", "--regen-goldens"]
    variables = os.environ | {"VALUE": str(value), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL)


def wait_for_commit(folder, process):
    while not (folder / "committing").exists() and process.poll() is None:
        time.sleep(0.001)


def record(folder, value):
    """Returns how long the whole run took, and how long its end."""
    began, process = time.perf_counter(), start(folder, value)
    wait_for_commit(folder, process)
    committing = time.perf_counter()
    assert process.wait() == 0
    return time.perf_counter() - began, time.perf_counter() - committing


def contents(folder):
    return {x: x.is_file() and x.read_bytes() for x in (folder / "goldens").rglob("*")}


def values(folder):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert numgold(["verify", str(folder / "goldens")]) == 0, output.getvalue()
    manifests = list(folder.glob("goldens/test_kills/*.json"))
    assert len(manifests) == TESTS
    goldens = [np.unique(np.concatenate(list(load_golden(x).values()))) for x in manifests]
    assert all(len(golden) == 1 for golden in goldens), "a golden is part old, part new"
    return frozenset(float(golden[0]) for golden in goldens)


def main(folder):
    (folder / "pytest.ini").write_text("[pytest]\ngolden_calibrate = false\n")
    (folder / "test_kills.py").write_text(SOURCE)
    record(folder, 1)
    whole, end = record(folder, 0)
    clean, rng, tally = contents(folder), random.Random(0), Counter()
    states = {
        frozenset([0]): "all old",
        frozenset([0, 1]): "some of each",
        frozenset([1]): "all new",
    }
    while sum(tally.values()) < KILLS:
        process, late = start(folder, 1), sum(tally.values()) % 2
        if late:
            wait_for_commit(folder, process)
        time.sleep(rng.uniform(0, end if late else whole))
        process.kill()
        if process.wait():
            tally[states[values(folder)]] += 1
        record(folder, 0)
        assert contents(folder) == clean, "the next recording left something behind"
    print(f"{KILLS} kills, no golden damaged or mixed, no leftovers: {dict(tally)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
