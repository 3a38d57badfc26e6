"""From what a user types to a goldens folder, and a place in it."""

import configparser
import sys
from pathlib import Path
from typing import Any

from pytest_numgold.runtime.variables import WIDTH_SUFFIX
from pytest_numgold.store import names
from pytest_numgold.store.survey import root_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# pytest's configuration files in its own order, each with the sections that may hold settings.
_CONFIGURATIONS = {
    "pytest.toml": ["pytest"],
    ".pytest.toml": ["pytest"],
    "pytest.ini": ["pytest"],
    ".pytest.ini": ["pytest"],
    "pyproject.toml": ["tool.pytest.ini_options", "tool.pytest"],
    "tox.ini": ["pytest"],
    "setup.cfg": ["tool:pytest"],
}


class UsageError(Exception):
    pass


def find_project() -> tuple[Path, Path]:
    """The root and the goldens folder of the project around the working directory."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        for name, sections in _CONFIGURATIONS.items():
            if (folder / name).is_file() and (
                settings := _read(folder / name, sections)
            ) is not None:
                name = str(settings.get("golden_dir", "")).strip("'\"") or "goldens"
                return folder, folder / Path(name).expanduser()
        if (folder / "goldens").is_dir():
            return folder, folder / "goldens"
    return Path.cwd(), Path.cwd() / "goldens"


def _read(file: Path, sections: list[str]) -> Any:
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    try:
        if file.suffix != ".toml":
            parser = configparser.ConfigParser(
                interpolation=None, strict=False, inline_comment_prefixes=("#", ";")
            )
            parser.read_string(text)
            return parser[sections[0]] if parser.has_section(sections[0]) else None
        document = tomllib.loads(text)
    except (configparser.Error, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"can't read {file}: {error}") from None
    for section in sections:
        table = document
        for part in section.split("."):
            table = table.get(part, {})
        if table:
            return table
    return None


def locate(argument: str | None) -> tuple[Path, str]:
    """A goldens folder, and the manifest or subfolder in it that `argument` means."""
    file, _, test = (argument or "").partition("::")
    path = Path(file).resolve()
    project, usual = find_project()
    root = (root_of(path) if argument else None) or usual.resolve()
    if argument and not test and path.is_relative_to(root):
        start = "/".join(path.relative_to(root).parts)
    else:
        start = _mirror(file, test, path, project) if argument else ""
    if not (root / start).exists():
        raise UsageError(f"found no goldens at {argument or root}")
    return root, start


def _mirror(file: str, test: str, path: Path, project: Path) -> str:
    """Where the goldens of a test, a test file or a folder of tests lie."""
    if path.exists() and path.is_relative_to(project):
        file = "/".join(path.relative_to(project).parts)
    if test:
        return names.manifest_path(f"{file}::{WIDTH_SUFFIX.sub('', test)}")
    return names.directory_folder(file) if path.is_dir() else names.file_folder(file)
