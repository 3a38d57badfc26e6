"""False alarms and missed bugs when real libraries change under recorded goldens.

It records with the libraries of this Python, and checks with each of the other Pythons given. A
check is one workload in one of those. Nobody sets a numeric tolerance by hand.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from library_workloads import HELD_OUT, WORKLOADS
from scoring import HERE, run

PEER = "numpy.assert_allclose"


def score(folder, pythons, names):
    shutil.copy(HERE / "upgrades_project.py", folder / "test_rules.py")
    (folder / "pytest.ini").write_text("[pytest]\n")
    chosen = {"WORKLOADS": " ".join(names)}
    run(folder, chosen | {"RECORDING": "1"}, "--widths=1", "-k", "not default and not unmeasured")
    run(folder, chosen, "--widths=1,8", "--regen-goldens", "-k", "default")
    run(
        folder,
        chosen,
        "--widths=1,8",
        "--regen-goldens",
        "-ogolden_calibrate=false",
        "-k",
        "unmeasured",
    )
    return [
        [run(folder, chosen | bug, "--widths=2", python=python) for bug in ({}, {"BUG": "1"})]
        for python in pythons
    ]


def report(title, results, names):
    checks = [(place, name) for place in range(len(results)) for name in names]
    print(f"\n{title}: {len(names)} workloads, {len(checks)} checks\n")
    print(f"| Rule | False alarms | Missed bugs | Missed where {PEER} passes |\n|---|--:|--:|--:|")
    lists = {}
    for rule in results[0][0]:
        alarms = [(place, name) for place, name in checks if not results[place][0][rule][name]]
        missed = [(place, name) for place, name in checks if results[place][1][rule][name]]
        fair = [(place, name) for place, name in missed if results[place][0][PEER][name]]
        print(f"| {rule} | {len(alarms)} | {len(missed)} | {len(fair)} |")
        lists[rule] = alarms, missed
    print(
        "\ndefault, by Python and workload\n  false alarms: {}\n  missed: {}".format(
            *lists["default"]
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+")
    parser.add_argument("--tuning", action="store_true", help="leave out the held-out workloads")
    parser.add_argument("--keep", type=Path, help="an empty folder for the project and its output")
    options = parser.parse_args()
    names = [name for name in WORKLOADS if not (options.tuning and name in HELD_OUT)]
    with tempfile.TemporaryDirectory() as scratch:
        results = score(options.keep or Path(scratch), options.pythons, names)
    report("all", results, names)
    if not options.tuning:
        report("held out", results, HELD_OUT)
