"""False alarms and missed bugs of several tolerance rules on the same work. Needs x86-64 Linux.

Nobody sets a tolerance by hand. A workload is a false alarm if its correct code fails in any of the
environments. A bug is missed if it passes: at home, where it was recorded, or elsewhere.

With `--device cuda`, elsewhere is that device, and only torch's workloads run, with no network.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from workloads import WORKLOADS

from pytest_numgold.runtime.rounding import portable_variables

HERE = Path(__file__).resolve().parent
OLDEST = portable_variables()
# No calibration probe sees these kernels.
UNSEEN = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Sandybridge",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2",
}


def run(folder, variables, *flags):
    """Whether each workload passed at every width, by rule."""
    plugins = ["-p", "numgold"]
    if "TORCH_ONLY" not in variables:
        plugins += ["-p", "regressions", "-p", "pytest_datadir.plugin"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "--junitxml=junit.xml", *plugins]
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    variables = variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": path}
    done = subprocess.run(
        [*command, *flags], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    # A workload that crashes would count as a false alarm of every rule.
    if done.returncode not in (0, 1) or "failed on setup" in (folder / "junit.xml").read_text():
        sys.exit(done.stdout + done.stderr)
    passed = defaultdict(dict)
    for test in ElementTree.parse(folder / "junit.xml").iter("testcase"):
        name, rule = re.search(r"\[(\w+)-(.+?)\]", test.get("name")).groups()
        if test.find("skipped") is None:
            passed[rule][name] = passed[rule].get(name, True) and not list(test)
    return passed


def missed(folder, variables):
    found = defaultdict(list)
    for index in range(max(len(bugs) for _, bugs in WORKLOADS.values())):
        for rule, passed in run(folder, variables | {"BUG": str(index)}, "--widths=1").items():
            found[rule] += [f"{x}:{WORKLOADS[x][1][index]}" for x in passed if passed[x]]
    return found


def main(folder, device):
    shutil.copy(HERE / "tolerances_project.py", folder / "test_rules.py")
    (folder / "pytest.ini").write_text("[pytest]\n")
    here = {"TORCH_ONLY": "1"} if device else {}
    there = here | {"DEVICE": device} if device else UNSEEN
    by_hand = ["-k", "not default and not calib", *([] if device else ["--regen-all"])]
    run(folder, here | {"RECORDING": "1"}, "--widths=1", *by_hand)
    run(folder, here, "--widths=1,8", "--regen-goldens", "-k", "default")
    run(folder, here, "--widths=1,8", "--regen-goldens", "--calibrate-goldens", "-k", "calibrated")
    places = [(there, "1")] if device else [(here, "1,2,3,8"), (OLDEST, "1,2"), (there, "1,3")]
    clean = [run(folder, variables, f"--widths={widths}") for variables, widths in places]
    home, elsewhere = missed(folder, here), missed(folder, there)

    names = list(clean[0]["default"])
    print(f"{len(names)} workloads, {sum(len(WORKLOADS[name][1]) for name in names)} bugs\n")
    print("| Rule | False alarms | Missed at home | Missed elsewhere |\n|---|---:|---:|---:|")
    alarms = {x: [name for name in names if not all(r[x][name] for r in clean)] for x in home}
    for rule in home:
        print(f"| {rule} | {len(alarms[rule])} | {len(home[rule])} | {len(elsewhere[rule])} |")
    for rule in ("default", "calibrated"):
        print(f"\n{rule}\n  false alarms: {alarms[rule]}\n  missed: {home[rule] + elsewhere[rule]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="the torch device that stands for another machine")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().device)
