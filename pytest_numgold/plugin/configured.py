"""The checked values of the flags and the ini settings."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_numgold.errors import UsageError
from pytest_numgold.golden.policy import Action, Policy
from pytest_numgold.plugin.internals import ini_value
from pytest_numgold.plugin.options import as_usage_errors, main_home, read_widths
from pytest_numgold.settings import defaults_of, setting
from pytest_numgold.store.homes import GoldensFolder

_ACTIONS = {
    "--regen-goldens": Action.REGEN,
    "--add-goldens": Action.ADD,
    "--accept-goldens": Action.ACCEPT,
}


class Settings(NamedTuple):
    policy: Policy
    home: GoldensFolder
    is_only_home: bool  # its folder was named on the command line
    widths: tuple[int, ...]
    repeat: int
    prune: bool
    deterministic: bool
    report: Path | None
    against: str | Path | None  # a revision, or a report


@as_usage_errors()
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
    return Settings(
        policy,
        main_home(config),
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


def _report_path(config: pytest.Config, text: str | None) -> Path | None:
    if text is None:
        return None
    path = config.invocation_params.dir / Path(text).expanduser()
    if path.suffix.lower() not in (".html", ".json", ".md"):
        raise pytest.UsageError(f"--golden-report needs a .md, .html or .json path, not {text!r}")
    return path
