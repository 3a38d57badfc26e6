"""Flags, ini settings and markers, and their checked values."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_numgold.errors import UsageError
from pytest_numgold.golden.policy import Action, Policy
from pytest_numgold.plugin.internals import ini_value
from pytest_numgold.settings import defaults_of, parse_widths, parsed, setting
from pytest_numgold.store.homes import Home, home_around

_SWITCHES = {
    "--regen-goldens": "accept what the selected tests compute now",
    "--add-goldens": "record missing goldens and this environment's bits; changes no value",
    "--accept-goldens": "accept new bits that are within tolerance, and keep the reference",
    "--prune-goldens": "delete the goldens of test files and functions that are gone",
    "--golden-strict": "fail a test whose golden check was skipped, swallowed or empty",
    "--calibrate-goldens": "measure each passing test's rounding noise, and store a tolerance",
    "--golden-explain": "name the operators and lines that make the selected tests' bits differ",
    "--golden-deterministic": "run every test as if it had the deterministic marker",
}
_ACTIONS = {
    "--regen-goldens": Action.REGEN,
    "--add-goldens": Action.ADD,
    "--accept-goldens": Action.ACCEPT,
}
_SETTINGS = {
    "golden_dir": "folder of the goldens, from the rootdir (default: goldens)",
    "golden_strict": "true to run as with --golden-strict",
    "golden_calibrate": "true to calibrate each golden that a recording adds or replaces",
    "golden_widths": "thread widths to run at when --widths isn't given, such as 1,8",
    "golden_tolerances": "tolerances by dtype, such as float32=1e-4 float64=1e-10",
    "golden_floor": "least magnitude that a tolerance is scaled by (default: 0)",
    "golden_packages": "more distributions whose version is part of the environment",
}
_MARKERS = (
    "golden(across=, tol=, ...): defaults of assert_golden, and parameters that share one golden",
    "widths(*widths): run the test at each of these thread widths, whatever --widths says",
    "deterministic(seed=0): run the test and its function fixtures under deterministic(seed)",
)


class Settings(NamedTuple):
    policy: Policy
    home: Home
    is_only_home: bool  # its folder was named on the command line
    widths: tuple[int, ...]
    repeat: int
    prune: bool
    deterministic: bool
    report: Path | None
    against: str | Path | None  # a revision, or a report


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
        metavar="REV",
        help="demand the bits that a git revision computes here, or those of a .json report",
    )
    group.addoption("--golden-report", metavar="PATH", help="write a .html, .json or .md report")
    for name, text in _SETTINGS.items():
        parser.addini(name, text)


def add_markers(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


@contextmanager
def _as_usage_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


@_as_usage_errors()
def read_settings(config: pytest.Config) -> Settings:
    option, ini = config.option, partial(ini_value, config)
    if option.golden_repeat < 1:
        raise UsageError(f"--golden-repeat must be at least 1, not {option.golden_repeat}")
    report = _report_path(config, option.golden_report)
    policy = Policy(
        _action(config),
        option.golden_mode,
        defaults_of(ini),
        setting(ini, "golden_packages"),
        option.calibrate_goldens,
        setting(ini, "golden_calibrate"),
        bool(report),
        setting(ini, "golden_strict") or option.golden_strict,
        option.golden_explain,
    )
    folder = setting(ini, "golden_dir")
    home = Home(config.rootpath, config.rootpath / Path(folder).expanduser())
    if not config.inipath:  # then the rootdir follows the working directory
        home = home_around(config.rootpath, folder) or home
    if home.root.resolve().is_relative_to(home.folder.resolve()):
        raise UsageError(f"golden_dir must be a folder of its own, not {folder!r}")
    return Settings(
        policy,
        home,
        any(each.startswith("golden_dir") for each in option.override_ini or ()),
        read_widths(config, option.widths),
        option.golden_repeat,
        option.prune_goldens,
        option.golden_deterministic,
        report,
        _against(config, option.golden_against),
    )


def _action(config: pytest.Config) -> Action:
    given = [flag for flag in _ACTIONS if config.getoption(flag)]
    if len(given) > 1:
        raise pytest.UsageError(f"give {given[0]} or {given[1]}, not both")
    if config.option.golden_against is not None and given and given != ["--add-goldens"]:
        raise pytest.UsageError(f"{given[0]} accepts changes, so leave out --golden-against")
    return _ACTIONS[given[0]] if given else Action.CHECK


def _against(config: pytest.Config, text: str | None) -> str | Path | None:
    if text is None or not text.lower().endswith(".json"):
        return text
    return config.invocation_params.dir / Path(text).expanduser()


@_as_usage_errors()
def read_widths(config: pytest.Config, flag: str | None) -> tuple[int, ...]:
    if flag is not None:
        return tuple(parsed("--widths", flag, parse_widths))
    return tuple(setting(partial(ini_value, config), "golden_widths"))


def _report_path(config: pytest.Config, text: str | None) -> Path | None:
    if text is None:
        return None
    path = config.invocation_params.dir / Path(text).expanduser()
    if path.suffix.lower() not in (".html", ".json", ".md"):
        raise pytest.UsageError(f"--golden-report needs a .md, .html or .json path, not {text!r}")
    return path
