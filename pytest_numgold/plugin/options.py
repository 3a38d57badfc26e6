"""Declares the flags, ini settings and markers, and reads them into `Settings`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_numgold.errors import UsageError
from pytest_numgold.plugin.internals import ini_value, setup_from
from pytest_numgold.settings import SETTINGS, defaults_of, parse_widths, parsed, setting
from pytest_numgold.store.layout import GoldensFolder, goldens_around
from pytest_numgold.store.owners import launcher_rank

if TYPE_CHECKING:
    from pytest_numgold.check.context import Settings

_RECORDING_FLAGS = {
    "--regen-goldens": "REGEN",
    "--add-goldens": "ADD",
    "--accept-goldens": "ACCEPT",
}
_SWITCHES = {
    "--regen-goldens": "accept what the selected tests compute now",
    "--add-goldens": "record missing goldens and this environment's bits; changes no value",
    "--accept-goldens": "accept new bits that are within tolerance, and keep the reference",
    "--prune-goldens": "delete the goldens of test files and functions that are gone",
    "--golden-strict": "fail a test that wasn't checked in full, even with golden_strict = false",
    "--calibrate-goldens": "measure each passing test's rounding noise, and store a tolerance",
    "--golden-explain": "name the edit, operator or line that moved a value, and judge each edit",
    "--golden-deterministic": "run every test as if it had the deterministic marker",
}
# These do nothing in a run that has no golden and no flag.
_PASSIVE_SETTINGS = {"golden_strict", "golden_calibrate"}
_PATH_FLAGS = ("--golden-report", "--golden-against", "--golden-review")
_MARKERS = {
    "golden": "(across=, tol=, ...): defaults of assert_golden, and parameters that share a golden",
    "widths": "(*widths): run the test at each of these thread widths, whatever --widths says",
    "deterministic": "(seed=0): run the test and its function fixtures under deterministic(seed)",
}


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("numgold", "golden values")
    for flag, text in _SWITCHES.items():
        group.addoption(flag, action="store_true", help=text)
    group.addoption("--widths", metavar="1,8", help="run each test once at each thread width")
    group.addoption(
        "--golden-mode",
        choices=("auto", "bitwise", "tolerance"),
        default="auto",
        help="force one kind of comparison",
    )
    group.addoption(
        "--golden-repeat",
        type=int,
        default=1,
        metavar="N",
        help="run each test N times at each width; its golden values must repeat bit for bit",
    )
    group.addoption(
        "--golden-against",
        metavar="BASE",
        help="demand the bits that a revision or another Python computes here, or a .json report's",
    )
    group.addoption(
        "--golden-review",
        metavar="BASE",
        help="say what moves the tests' values since a revision or another Python; needs no golden",
    )
    group.addoption("--golden-report", metavar="PATH", help="write a .html, .json or .md report")
    for name, (text, _, _) in SETTINGS.items():
        parser.addini(name, text)


def add_markers(config: pytest.Config) -> None:
    for name, text in _MARKERS.items():
        config.addinivalue_line("markers", name + text)


@contextmanager
def as_usage_errors() -> Iterator[None]:
    """Raise this package's usage errors as pytest's, which it prints without a traceback."""
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


@as_usage_errors()
def read_widths(config: pytest.Config, flag: str | None) -> tuple[int, ...]:
    """Return the widths of `--widths`, or else those of the ini setting."""
    if flag is not None:
        return tuple(parsed("--widths", flag, parse_widths))
    return tuple(setting(partial(ini_value, config), "golden_widths"))


@as_usage_errors()
def main_goldens(config: pytest.Config) -> GoldensFolder:
    """Return the goldens folder of the rootdir."""
    folder = setting(partial(ini_value, config), "golden_dir")
    goldens = GoldensFolder(config.rootpath, config.rootpath / Path(folder).expanduser())
    if not config.inipath:  # then the rootdir follows the working directory
        goldens = goldens_around(config.rootpath, folder) or goldens
    if goldens.root.resolve().is_relative_to(goldens.folder.resolve()):
        raise UsageError(f"golden_dir must be a folder of its own, not {folder!r}")
    return goldens


@as_usage_errors()
def read_settings(config: pytest.Config) -> Settings:
    """Read all flags and settings, and refuse those that contradict each other."""
    from pytest_numgold.check.context import Settings
    from pytest_numgold.check.decide import Action

    option = config.option
    ini = partial(ini_value, config)
    if option.golden_repeat < 1:
        raise UsageError(f"--golden-repeat must be at least 1, not {option.golden_repeat}")
    given = [flag for flag in _RECORDING_FLAGS if config.getoption(flag)]
    if len(given) > 1:
        raise UsageError(f"give {given[0]} or {given[1]}, not both")
    if option.golden_against is not None and given and given != ["--add-goldens"]:
        raise UsageError(f"{given[0]} accepts changes, so leave out --golden-against")
    report = _report_path(config, option.golden_report)
    against = _against(config, option.golden_against)
    if report and isinstance(against, Path) and _is_same_file(report, against):
        raise UsageError(
            f"--golden-report would replace {option.golden_against}, which is the base of "
            "--golden-against. Give the new report another name."
        )
    return Settings(
        action=Action[_RECORDING_FLAGS[given[0]]] if given else Action.CHECK,
        mode=option.golden_mode,
        defaults=defaults_of(ini),
        packages=setting(ini, "golden_packages"),
        widths=read_widths(config, option.widths),
        repeat=option.golden_repeat,
        calibrate=option.calibrate_goldens,
        # A probe can't take a rank's place.
        calibrate_new=setting(ini, "golden_calibrate") and launcher_rank() is None,
        prune=option.prune_goldens,
        strict=setting(ini, "golden_strict") or option.golden_strict,
        explain=option.golden_explain,
        deterministic=option.golden_deterministic,
        has_one_folder=any(each.startswith("golden_dir") for each in option.override_ini or ()),
        report=report,
        against=against,
        build=setting(ini, "golden_build"),
        review=_review(config, option.golden_review),
    )


def _is_same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


@as_usage_errors()
def refuse_misread_paths(config: pytest.Config, arguments: Sequence[str]) -> None:
    """Refuse a run in which pytest took the value of a flag for a path to tests.

    It looks for the ini file before it knows our flags, and starts from every path that exists.
    """
    start = config.invocation_params.dir
    given = {
        flag: value
        for flag, value in pairwise(arguments)
        if flag in _PATH_FLAGS and os.path.exists(start / value)  # noqa: PTH110
    }
    if given and setup_from(config, [*given.values()]) != setup_from(config, []):
        spelled = " ".join(shlex.quote(f"{flag}={value}") for flag, value in given.items())
        raise UsageError(
            f"pytest took {' and '.join(given.values())} for a path to tests, and so didn't find "
            f"this project's folder and settings. Join the flag and its value: {spelled}"
        )


def _against(config: pytest.Config, text: str | None) -> str | Path | None:
    """Return the base of `--golden-against`. It is a path only for a JSON report."""
    if text is not None and not text.strip():
        raise UsageError("--golden-against needs a revision or a report, but its value is empty")
    if text is None or not text.lower().endswith(".json"):
        return text
    return config.invocation_params.dir / Path(text).expanduser()


def _review(config: pytest.Config, text: str | None) -> str | None:
    if text is None:
        return None
    if not text.strip():
        raise UsageError("--golden-review needs a revision, but its value is empty")
    for flag in (*_RECORDING_FLAGS, "--calibrate-goldens", "--prune-goldens"):
        if config.getoption(flag):
            raise UsageError(f"--golden-review stores nothing, so leave out {flag}")
    return text.strip()


def _report_path(config: pytest.Config, text: str | None) -> Path | None:
    if text is None:
        return None
    path = config.invocation_params.dir / Path(text).expanduser()
    if path.suffix.lower() not in (".html", ".json", ".md"):
        raise UsageError(f"--golden-report needs a .md, .html or .json path, not {text!r}")
    return path


def is_any_given(config: pytest.Config) -> bool:
    """Tell whether any flag or setting of this plugin is in use."""
    option = config.option
    values = option.widths, option.golden_against, option.golden_review, option.golden_report
    return (
        any(map(config.getoption, _SWITCHES))
        or any(value is not None for value in values)
        or (option.golden_mode, option.golden_repeat) != ("auto", 1)
        or any(ini_value(config, name) != "" for name in SETTINGS.keys() - _PASSIVE_SETTINGS)
    )


def may_rerun(config: pytest.Config) -> bool:
    """Tell whether other processes may run the tests while this one lives."""
    given = config.known_args_namespace
    reruns = (
        given.golden_explain,
        given.golden_against,
        given.golden_review,
        given.calibrate_goldens,
    )
    records = given.regen_goldens or given.add_goldens
    return any(reruns) or bool(records or given.widths or ini_value(config, "golden_widths"))


def has_any_marker(item: pytest.Item) -> bool:
    return any(marker.name in _MARKERS for marker in item.iter_markers())


def may_select_widths(config: pytest.Config) -> bool:
    """Tell whether ids may choose widths, either pasted or remembered by `--lf`."""
    return getattr(config.option, "lf", False) or any("[width=" in text for text in config.args)
