"""False alarms and missed bugs of several tolerance rules on the same work. Needs x86-64 Linux.

Nobody sets a tolerance by hand. A workload is a false alarm if its correct code fails in any of the
environments. A bug is missed if it passes: where it was recorded, or on other kernels.

With `--device cuda`, that device stands for those, and only torch's workloads run, with no network.
"""

import argparse
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import scoring
from workloads import WORKLOADS

from pytest_numgold.runtime.rounding import portable_variables

OLDEST = portable_variables()
# No calibration probe sees these kernels.
UNSEEN = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Sandybridge",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2",
}


def run(folder, variables, *flags, bug=-1):
    """The bug is in a file, so that the base of --golden-against doesn't have it."""
    (folder / "bug.txt").write_text(str(bug))
    peers = ["-p", "regressions", "-p", "pytest_datadir.plugin"] * ("TORCH_ONLY" not in variables)
    return scoring.run(folder, variables, *peers, *flags)


def check(folder, variables, widths, bug=-1):
    passed = run(folder, variables, f"--widths={widths}", bug=bug)
    if "TORCH_ONLY" not in variables:
        against = [f"--widths={widths}", "--golden-against=HEAD", "-k", "default"]
        passed["against"] = run(folder, variables, *against, bug=bug)["default"]
    return passed


def missed(folder, variables):
    found = defaultdict(list)
    for index in range(max(len(bugs) for _, bugs in WORKLOADS.values())):
        for rule, passed in check(folder, variables, "1", index).items():
            found[rule] += [f"{x}:{WORKLOADS[x][1][index]}" for x in passed if passed[x]]
    return found


def main(folder, device):
    shutil.copy(scoring.HERE / "tolerances_project.py", folder / "test_rules.py")
    (folder / "pytest.ini").write_text("[pytest]\n")
    here = {"TORCH_ONLY": "1"} if device else {}
    there = here | {"DEVICE": device} if device else UNSEEN
    by_hand = ["-k", "not default and not unmeasured", *([] if device else ["--regen-all"])]
    run(folder, here | {"RECORDING": "1"}, "--widths=1", *by_hand)
    run(
        folder,
        here,
        "--widths=1,8",
        "--regen-goldens",
        "-ogolden_calibrate=false",
        "-k",
        "unmeasured",
    )
    run(folder, here, "--widths=1,8", "--regen-goldens", "-k", "default")
    if not device:
        scoring.commit(folder)
    places = [(there, "1")] if device else [(here, "1,2,3,8"), (OLDEST, "1,2"), (there, "1,3")]
    clean = [check(folder, *place) for place in places]
    recorded, other = missed(folder, here), missed(folder, there)

    names = list(clean[0]["default"])
    print(f"{len(names)} workloads, {sum(len(WORKLOADS[name][1]) for name in names)} bugs\n")
    print(
        "| Rule | False alarms | Missed where recorded | Missed on other kernels |",
        "|---|--:|--:|--:|",
        sep="\n",
    )
    alarms = {x: [name for name in names if not all(r[x][name] for r in clean)] for x in recorded}
    for rule in recorded:
        print(f"| {rule} | {len(alarms[rule])} | {len(recorded[rule])} | {len(other[rule])} |")
    for rule in recorded.keys() & {"default", "unmeasured", "against"}:
        print(f"\n{rule}\n  false alarms: {alarms[rule]}\n  missed: {recorded[rule] + other[rule]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="the torch device that stands for another machine")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().device)
