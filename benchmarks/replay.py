"""Reviews each of a library's last commits against its parent, to try `--golden-review` on it.

    python benchmarks/replay.py CLONE PACKAGE COUNT [--only-related] [--output DIR] -- ARGUMENTS

It checks out other commits in CLONE. The arguments are pytest's, and name the tests. It also runs
the parent's tests on the new code, which shows what the suite notices alone.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=options.clone, text=True)


def pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-rfE", *arguments]
    output = subprocess.run(command, cwd=options.clone, capture_output=True, text=True).stdout
    return output, set(re.findall(r"^(?:FAILED|ERROR) (\S+)", output, re.MULTILINE))


def related_tests(changed):
    names = {f"test_{Path(file).stem.lstrip('_')}.py" for file in changed}
    names |= {Path(file).name for file in changed if Path(file).name.startswith("test_")}
    files = (x for x in git("ls-files").split() if "iotools" not in x)  # which need a network
    return [file for file in files if Path(file).name in names]


def replay(commit):
    git("checkout", "-qf", commit)
    changed = set(git("diff", "--name-only", "HEAD^", "--", options.package).split())
    arguments = list(options.arguments)
    if options.only_related:
        if not (files := related_tests(changed)):
            return False
        arguments += files
    start = time.monotonic()
    output, failed = pytest("--golden-review=HEAD^", *arguments)
    seconds = time.monotonic() - start
    (options.output / f"{commit}.txt").write_text(output)
    old_tests = git("diff", "--name-only", "--diff-filter=M", "HEAD^", "--", "*tests/*").split()
    noticed = set()
    if old_tests:
        git("checkout", "-q", "HEAD^", "--", *old_tests)
        noticed = pytest(*arguments, "--continue-on-collection-errors")[1] - failed
    headline = re.search(r"^(.* values? against .*)", output, re.MULTILINE)
    print(git("log", "-1", "--format=%h %<(50,trunc)%s").strip(), f"{seconds:4.0f} s", end=" ")
    print(
        headline[1] if headline else "NO REVIEW", f"| the suite alone: {len(noticed)}", flush=True
    )
    return True


parser = argparse.ArgumentParser()
parser.add_argument("clone", type=Path)
parser.add_argument("package")
parser.add_argument("count", type=int)
parser.add_argument("--only-related", action="store_true", help="the changed modules' test files")
parser.add_argument("--skip", type=int, default=0, help="so many of the latest commits")
parser.add_argument("--output", type=Path, help="a folder for what each review prints")
split = sys.argv.index("--")
options = parser.parse_args(sys.argv[1:split])
options.arguments = sys.argv[split + 1 :]
options.output = options.output or Path(tempfile.mkdtemp())
options.output.mkdir(parents=True, exist_ok=True)
head, left = git("rev-parse", "HEAD").strip(), options.count
try:
    for commit in git("log", "--first-parent", "--format=%h", "--", options.package).split()[
        options.skip : -1
    ]:
        if left:
            left -= replay(commit)
finally:
    git("checkout", "-qf", head)
