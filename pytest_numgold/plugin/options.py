"""Flags, ini settings and markers, and their checked values."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import pytest

from pytest_numgold.compare.rule import DEFAULT_TOLERANCES, Defaults, checked_tolerance
from pytest_numgold.golden.policy import Action, Policy
from pytest_numgold.plugin.internals import ini_text
from pytest_numgold.runtime.variables import checked_widths

T = TypeVar("T")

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
    root: Path
    golden_dir: Path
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
    group.addoption("--golden-report", metavar="PATH", help="write a .html or .json report")
    for name, text in _SETTINGS.items():
        parser.addini(name, text)


def add_markers(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


def read_settings(config: pytest.Config) -> Settings:
    option = config.option
    action = _action(config)
    if option.golden_repeat < 1:
        raise pytest.UsageError(f"--golden-repeat must be at least 1, not {option.golden_repeat}")
    defaults = Defaults(
        _ini(config, "golden_tolerances", _tolerances, {}),
        _ini(config, "golden_floor", _floor, 0.0),
    )
    packages: tuple[str, ...] = _ini(config, "golden_packages", _names, ())
    report = _report_path(config, option.golden_report)
    strict = _ini(config, "golden_strict", _switch, False) or option.golden_strict
    policy = Policy(
        action,
        option.golden_mode,
        defaults,
        packages,
        option.calibrate_goldens,
        _ini(config, "golden_calibrate", _switch, False),
        bool(report),
        strict,
        option.golden_explain,
    )
    folder = ini_text(config, "golden_dir").strip().strip("'\"") or "goldens"
    root = _root(config, folder)
    golden_dir = root / Path(folder).expanduser()
    if root.resolve().is_relative_to(golden_dir.resolve()):
        raise pytest.UsageError(f"golden_dir must be a folder of its own, not {folder!r}")
    return Settings(
        policy,
        root,
        golden_dir,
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


def read_widths(config: pytest.Config, flag: str | None) -> tuple[int, ...]:
    if flag is not None:
        return _parsed("--widths", flag, _widths)
    return _ini(config, "golden_widths", _widths, ())


def _root(config: pytest.Config, folder: str) -> Path:
    """With no ini file the rootdir follows the working directory, so look up for the goldens."""
    root = config.rootpath
    above = () if config.inipath else (root, *root.parents)
    return next((path for path in above if (path / folder / "_environments").is_dir()), root)


def _report_path(config: pytest.Config, text: str | None) -> Path | None:
    if text is None:
        return None
    path = config.invocation_params.dir / Path(text).expanduser()
    if path.suffix.lower() not in (".html", ".json"):
        raise pytest.UsageError(f"--golden-report needs a path ending in .html or .json: {text!r}")
    return path


def _ini(config: pytest.Config, name: str, parse: Callable[[str], T], unset: T) -> T:
    text = ini_text(config, name)
    return _parsed(name, text, parse) if text.strip() else unset


def _parsed(name: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise pytest.UsageError(f"{name} is {text.strip()!r}: {error}") from None


def _words(text: str) -> list[str]:
    return re.findall(r"""[^\s,;'"\[\]{}]+""", text)


def _switch(text: str) -> bool:
    word = " ".join(_words(text)).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false")
    return word in ("true", "yes", "on", "1")


def _names(text: str) -> tuple[str, ...]:
    return tuple(_words(text))


def _widths(text: str) -> tuple[int, ...]:
    if not all(word.isdecimal() for word in _words(text)):
        raise ValueError("thread widths are positive whole numbers, such as 1,8")
    return checked_widths([int(word) for word in _words(text)])


def _number(name: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        raise ValueError(f"{name} must be a number such as 1e-4 or 0.5") from None
    return checked_tolerance(name, value)


def _floor(text: str) -> float:
    return _number("the floor", text.strip().strip("'\"") or "0")


def _tolerances(text: str) -> dict[str, float]:
    tolerances = {}
    for word in _words(re.sub(r"""['"]?\s*[=:]\s*['"]?""", "=", text)):
        dtype, _, value = word.partition("=")
        if dtype.lower() not in DEFAULT_TOLERANCES and not re.fullmatch(r"float8_e\dm\d\w*", dtype):
            raise ValueError(
                f"expected dtype=tolerance with float64, float32, float16 or bfloat16, not {word!r}"
            )
        tolerances[dtype.lower()] = _number(dtype, value)
    return tolerances
