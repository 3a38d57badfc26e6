from dataclasses import replace
from pathlib import Path

import pytest

from pytest_numgold.check.baseline import BaseValue
from pytest_numgold.rerun.cache import BaseCache
from pytest_numgold.rerun.reruns import Invocation

VALUES = {"test": {"#1": BaseValue(digests={"": "x"})}}
INVOCATION = Invocation(
    arguments=["--size=1"],
    folder=Path("project"),
    variables={"FAST": "0", "SHLVL": "1"},
    options={"randomly_seed": 1},
    basetemp=Path,
    cache=Path,
    say=print,
    cores=1,
)


@pytest.mark.parametrize(
    ("changes", "facts", "is_used"),
    [
        ({}, "commit", True),
        ({"arguments": ["--size=1", "--cache-clear"]}, "commit", True),
        ({"variables": {"FAST": "0", "SHLVL": "2"}}, "commit", True),
        ({}, "another commit", False),
        ({"arguments": ["--size=2"]}, "commit", False),
        ({"variables": {"FAST": "1", "SHLVL": "1"}}, "commit", False),
        ({"variables": {"SHLVL": "1"}}, "commit", False),
        ({"options": {"randomly_seed": 2}}, "commit", False),
        ({"folder": Path("project/tests")}, "commit", False),
    ],
)
def test_it_serves_only_the_same_invocation(tmp_path, changes, facts, is_used):
    BaseCache(tmp_path, INVOCATION, "commit").write(VALUES, [])
    again = BaseCache(tmp_path, replace(INVOCATION, **changes), facts)
    assert again.read() == (VALUES if is_used else {})


@pytest.mark.parametrize("change", ["edit", "delete", "create", "damage"])
def test_it_lasts_while_the_files_that_were_read_do(tmp_path, change):
    (folder := tmp_path / "cache").mkdir()
    (data := tmp_path / "data").write_text("1")
    cache = BaseCache(folder, INVOCATION)
    cache.write(VALUES, [str(data), str(tmp_path / "optional")])
    assert cache.read() == VALUES
    {
        "edit": lambda: data.write_text("22"),
        "delete": data.unlink,
        "create": (tmp_path / "optional").touch,
        "damage": lambda: next(folder.iterdir()).write_text("{"),
    }[change]()
    assert cache.read() == {}
