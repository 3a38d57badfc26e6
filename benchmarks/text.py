"""The time and memory of checking a text of numbers, as ratios to `np.loadtxt` on the same file."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TEST = """
import os, time
from pathlib import Path
import numpy as np
from peak import memory, reset_peak_memory
from pytest_numgold import assert_golden

def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start

def test():
    before, path, times = reset_peak_memory(), Path("out.txt"), range(int(os.environ["TIMES"]))
    check = min(seconds(assert_golden, path) for _ in times)
    peak = (memory("VmHWM") - before) * 2**20 / path.stat().st_size
    load = min(seconds(np.loadtxt, path, usecols=eval(os.environ["COLUMNS_READ"])) for _ in times)
    print(f"RESULT {check:.2f}s, {check / load:.1f} times np.loadtxt; memory {peak:.1f}x the file")
"""
# Of each: the format of a line, and the columns that hold its numbers.
FORMS = {
    "%.18e": (" ".join(["%.18e"] * 10), None),
    "%.6e": (" ".join(["%.6e"] * 10), None),
    "a log with words": (" ".join(["x= %.6e"] * 10), list(range(1, 20, 2))),
}


def measure(folder, name, count):
    line, columns = FORMS[name]
    np.savetxt(
        folder / "out.txt", np.random.default_rng(0).standard_normal((count // 10, 10)), line
    )
    variables = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(Path(__file__).parent.resolve()),
        "COLUMNS_READ": repr(columns),
        "TIMES": "3" if count <= 10**6 else "1",
    }
    for flag in ("--regen-goldens", "--golden-mode=tolerance"):
        command = [sys.executable, "-m", "pytest", "-s", "-pnumgold", flag]
        output = subprocess.check_output(command, cwd=folder, env=variables, text=True)
    print(f"{count:,} numbers as {name}: {re.search('RESULT (.*)', output)[1]}", flush=True)


if __name__ == "__main__":
    for name, count in [*((name, 10**6) for name in FORMS), ("%.6e", 10**7)]:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "test_it.py").write_text(TEST)
            measure(Path(scratch), name, count)
