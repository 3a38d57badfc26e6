import os
import subprocess
import sys

import pytest

from pytest_numgold.cli import main
from pytest_numgold.runtime.rounding import portable_variables


@pytest.mark.slow
def test_the_examples_pass_at_both_widths_under_the_oldest_instruction_set(pytestconfig):
    command = [sys.executable, "-m", "pytest", "tests/examples", "--widths", "1,8"]
    variables = os.environ | portable_variables() | {"NVIDIA_TF32_OVERRIDE": "0"}
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    assert "34 checks: 0 bitwise, 34 by tolerance" in done.stdout


def test_the_committed_goldens_are_sound(pytestconfig):
    assert main(["verify", str(pytestconfig.rootpath / "goldens")]) == 0
