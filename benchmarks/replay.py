"""Reviews planted bugs and real commits of other libraries, to try `--golden-review` on them.

    python benchmarks/replay.py CLONES OUTPUT {bugs,inputs,commits} [LIBRARY | LIBRARY:NUMBER ...]

replay.json lists the libraries, the bugs, the bugs that only other inputs show, and the commits,
each with its tests. Each test that a review writes is then run on both versions. CLONES is a folder
with a clone of each library, in which this checks out other commits. What each review prints goes
to OUTPUT. The libraries' own dependencies must be importable, and fluids needs pytest 8.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

CASES = json.loads(Path(__file__).with_suffix(".json").read_text())
VARIABLES = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MPLBACKEND": "agg",
    "KORNIA_TEST_IN_SUBPROCESS": "1",  # which spares a compilation at its start
}


def git(clone, *arguments):
    subprocess.run(["git", *arguments], cwd=clone, check=True)


def review(clone, base, tests, output):
    """Return the JSON report of a review."""
    report = output.with_suffix(".json")
    report.unlink(missing_ok=True)
    flags = [f"--golden-review={base}", f"--golden-report={report}", "-oaddopts=", "-Wignore"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=no",
        "-pnumgold",
        *flags,
        *shlex.split(tests),
    ]
    with output.with_suffix(".txt").open("w") as text:
        subprocess.run(command, cwd=clone, env=os.environ | VARIABLES, stdout=text, stderr=text)
    return json.loads(report.read_text())


def confirmed(clone, base, report, output):
    """Note whether the test of each finding fails as it is, and passes on the base."""
    findings = report["review"]["other_inputs"]
    for number, found in enumerate(findings):
        found["script"] = output.with_name(f"{output.name}-{number}.py")
        name = found["test"].removeprefix("def ").partition("(")[0]
        found["script"].write_text(
            f"import sys\nsys.path.insert(0, '')\n{found['test']}\n{name}()\n"
        )

    def passes(found):
        command = [sys.executable, "-Wignore", found["script"]]
        return not subprocess.run(command, cwd=clone, capture_output=True).returncode

    on_branch = list(map(passes, findings))
    git(clone, "checkout", "-qf", base)
    for found, has_passed in zip(findings, on_branch, strict=True):
        found["is_confirmed"] = passes(found) and not has_passed
    return report


def plant(clone, head, case, output):
    git(clone, "checkout", "-qf", head)
    file = clone / case["file"]
    source = file.read_bytes()
    assert source.count(case["old"].encode()) == 1
    file.write_bytes(source.replace(case["old"].encode(), case["new"].encode()))
    return confirmed(clone, "HEAD", review(clone, "HEAD", case["tests"], output), output)


def replay(clone, head, case, output):
    git(clone, "checkout", "-qf", case["commit"])
    return confirmed(clone, "HEAD^", review(clone, "HEAD^", case["tests"], output), output)


def summary(report):
    verdicts = Counter(x["verdict"] for x in report["edits"])
    states = Counter(x["state"] for x in report["review"]["other_edits"])
    states += Counter(
        ("near" if x["is_near"] else "far") + ("" if x["is_confirmed"] else " UNCONFIRMED")
        for x in report["review"]["other_inputs"]
    )
    counts = ", ".join(f"{number} {name}" for name, number in (verdicts + states).items())
    failed = sum(not test["passed"] for test in report["tests"])
    return f"{'passes' if report['review']['passed'] else 'FAILS '} {counts}; {failed} not passed"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("clones", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("kind", choices=["bugs", "inputs", "commits"])
    parser.add_argument("only", nargs="*")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    run = replay if options.kind == "commits" else plant
    for name, library in CASES.items():
        clone = options.clones / name
        for number, case in enumerate(library[options.kind]):
            if options.only and {name, f"{name}:{number}"}.isdisjoint(options.only):
                continue
            start = time.monotonic()
            output = options.output.absolute() / f"{options.kind}-{name}-{number}"
            try:
                text = summary(run(clone, library["head"], case, output))
            except (OSError, KeyError) as error:
                text = f"no review: {error!r}"
            finally:
                git(clone, "checkout", "-qf", library["head"])
            print(f"{name}:{number} {time.monotonic() - start:.0f} s {text}", flush=True)


if __name__ == "__main__":
    main()
