"""Reads a project's settings, for the plugin and the `numgold` command. It imports no NumPy."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_numgold.errors import UsageError
from pytest_numgold.runtime.variables import checked_widths

if TYPE_CHECKING:
    from pytest_numgold.compare.rule import Defaults

# A lookup gives a setting's value as it was written: a string, a number, a list or a table.
Lookup = Callable[[str], Any]

# These are pytest's configuration files in its own order, with the sections that hold settings.
CONFIGURATIONS = {
    "pytest.toml": ["pytest"],
    ".pytest.toml": ["pytest"],
    "pytest.ini": ["pytest"],
    ".pytest.ini": ["pytest"],
    "pyproject.toml": ["tool.pytest.ini_options", "tool.pytest"],
    "tox.ini": ["pytest"],
    "setup.cfg": ["tool:pytest"],
}


def configuration_in(folder: Path) -> Lookup | None:
    """Return the settings of the first file in a folder that pytest would take."""
    for name, sections in CONFIGURATIONS.items():
        if (folder / name).is_file():
            table = _section(folder / name, sections)
            if table is not None or "pytest" in name:
                return dict(table or {}).get
    return None


def _section(file: Path, sections: list[str]) -> Any:
    """Return the first of `sections` that a file has, or None."""
    import configparser

    from pytest_numgold import toml

    text = file.read_text(encoding="utf-8-sig", errors="replace")
    try:
        if file.suffix != ".toml":
            parser = configparser.ConfigParser(interpolation=None, strict=False)
            parser.read_string(text)
            return parser[sections[0]] if parser.has_section(sections[0]) else None
        document = toml.loads(text)
    except (configparser.Error, ValueError) as error:
        raise UsageError(f"can't read {file}: {error}") from None
    for section in sections:
        table: Any = document
        for part in section.split("."):
            table = table and table.get(part)
        if table is not None:
            return table
    return None


def setting(lookup: Lookup, name: str) -> Any:
    """Return the parsed value of a setting, or its default."""
    _, parse, unset = SETTINGS[name]
    value = lookup(name)
    if value is None:
        return unset
    text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
    # The ini format keeps a comment at the end of a line as part of the value.
    comment = r"(^|\s)#.*" if parse is _command else r"(^|\s)[#;].*"
    text = re.sub(comment, "", text)
    return parsed(name, text, parse) if text.strip() else unset


def defaults_of(lookup: Lookup) -> Defaults:
    """Return the project's default tolerances and floor."""
    from pytest_numgold.compare.rule import Defaults

    return Defaults(setting(lookup, "golden_tolerances"), setting(lookup, "golden_floor"))


def parsed(name: str, text: str, parse: Callable[[str], Any]) -> Any:
    """Parse the text of a setting or flag, and name it in any error."""
    try:
        return parse(text)
    except ValueError as error:
        raise UsageError(f"{name} is {text.strip()!r}: {error}") from None


def _folder(text: str) -> str:
    return text.strip().strip("'\"") or "goldens"


def _command(text: str) -> str:
    """Join the lines of a build command, so that the first that fails ends the build."""
    return " && ".join(line.strip() for line in text.splitlines() if line.strip())


def _words(text: str) -> list[str]:
    """Split a list as people write it: with commas, semicolons, spaces, quotes or brackets."""
    return re.findall(r"""[^\s,;'"\[\]{}]+""", text)


def _switch(text: str) -> bool:
    word = " ".join(_words(text)).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false")
    return word in ("true", "yes", "on", "1")


def _names(text: str) -> tuple[str, ...]:
    return tuple(_words(text))


def parse_widths(text: str) -> tuple[int, ...]:
    """Parse thread widths such as "1,8"."""
    if not all(word.isdecimal() for word in _words(text)):
        raise ValueError("thread widths are positive whole numbers, such as 1,8")
    return checked_widths([int(word) for word in _words(text)])


def _number(name: str, text: str) -> float:
    from pytest_numgold.compare.rule import checked_tolerance

    try:
        value = float(text)
    except ValueError:
        raise ValueError(f"{name} must be a number such as 1e-4 or 0.5") from None
    return checked_tolerance(name, value)


def _floor(text: str) -> float:
    return _number("the floor", text.strip().strip("'\"") or "0")


def _tolerances(text: str) -> dict[str, float]:
    """Parse pairs such as "float32=1e-4", which may also come as a TOML table."""
    from pytest_numgold.compare.rule import DEFAULT_TOLERANCES

    tolerances = {}
    for word in _words(re.sub(r"""['"]?\s*[=:]\s*['"]?""", "=", text)):
        dtype, _, value = word.partition("=")
        if dtype.lower() not in DEFAULT_TOLERANCES and not re.fullmatch(r"float8_e\dm\d\w*", dtype):
            raise ValueError(
                f"expected dtype=tolerance with float64, float32, float16 or bfloat16, not {word!r}"
            )
        tolerances[dtype.lower()] = _number(dtype, value)
    return tolerances


# Each setting has its line of help, its parser, and its value where it isn't set.
SETTINGS: dict[str, tuple[str, Callable[[str], Any], Any]] = {
    "golden_dir": (
        "folder of the goldens, from the rootdir (default: goldens)",
        _folder,
        "goldens",
    ),
    "golden_strict": (
        "false to let a test pass that wasn't checked in full (default: true)",
        _switch,
        True,
    ),
    "golden_calibrate": (
        "false to record goldens without measuring their noise (default: true)",
        _switch,
        True,
    ),
    "golden_widths": (
        "thread widths to run at when --widths isn't given, such as 1,8",
        parse_widths,
        (),
    ),
    "golden_tolerances": (
        "tolerances by dtype, such as float32=1e-4 float64=1e-10",
        _tolerances,
        {},
    ),
    "golden_floor": ("least magnitude that a tolerance is scaled by (default: 0)", _floor, 0.0),
    "golden_build": ("the shell command that builds a checkout (default: pip)", _command, None),
    "golden_packages": ("more distributions whose version is part of the environment", _names, ()),
}
