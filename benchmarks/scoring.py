"""Running a scratch project whose tests are named test[workload-rule]."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent


def run(folder, variables, *flags, python=sys.executable):
    """Whether each workload passed at every width, by rule. The output is left in `output.txt`."""
    command = [python, "-m", "pytest", "-q", "--tb=short", "--junitxml=junit.xml", "-p", "numgold"]
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    variables = os.environ | variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": path}
    done = subprocess.run(
        [*command, *flags], cwd=folder, env=variables, capture_output=True, text=True
    )
    with (folder / "output.txt").open("a") as file:
        print("$", python, *flags, f"\n{done.stdout}", file=file)
    # A workload that crashes would count as a false alarm of every rule.
    if done.returncode not in (0, 1) or "failed on setup" in (folder / "junit.xml").read_text():
        sys.exit(done.stdout + done.stderr)
    passed = defaultdict(dict)
    for test in ElementTree.parse(folder / "junit.xml").iter("testcase"):
        name, rule = re.search(r"\[(\w+)-(.+?)\]", test.get("name")).groups()
        if test.find("skipped") is None:
            passed[rule][name] = passed[rule].get(name, True) and not list(test)
    return passed


def commit(folder):
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.invalid"]
    for arguments in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "Record"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True)
