"""What is installed, as its metadata describes it. Imports none of it."""

import json
import re
from collections.abc import Iterable
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

_HEADER = re.compile(r"^(Name|Version|Classifier|Requires-Dist): *(.*)", re.MULTILINE)
_EXTRA = re.compile(r"""extra *== *["']([^"']+)""")
_TOP_MODULE = re.compile(r"\n(\w+)(?:/|(?:\.[\w-]+)?\.(?:py|so|pyd),)")


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class Distribution:
    def __init__(self, files: metadata.Distribution) -> None:
        self._files = files
        # importlib parses the whole file as an email, which takes twenty times as long.
        text = self._read("METADATA") or self._read("PKG-INFO")
        headers: dict[str, list[str]] = {}
        for header, value in _HEADER.findall(text.partition("\n\n")[0]):
            headers.setdefault(header, []).append(value.strip())
        self.name = canonical(headers.get("Name", [""])[0])
        self.version = headers.get("Version", [""])[0]
        self.classifiers = headers.get("Classifier", [])
        requirements = headers.get("Requires-Dist", [])
        if not requirements and self._read("requires.txt"):
            requirements = files.requires or []
        # By the extra that asks for them; "" holds those that it always needs.
        self.requirements: dict[str, set[str]] = {"": set()}
        for requirement in requirements:
            name = canonical(re.split(r"[^\w.-]", requirement, maxsplit=1)[0])
            for extra in _EXTRA.findall(requirement) or [""]:
                self.requirements.setdefault(extra, set()).add(name)

    @cached_property
    def modules(self) -> frozenset[str]:
        names = self._read("top_level.txt").split() or _TOP_MODULE.findall(
            "\n" + self._read("RECORD")
        )
        return frozenset(names or [self.name.replace("-", "_")]) - {"__pycache__"}

    @cached_property
    def is_pytest_plugin(self) -> bool:
        return "[pytest11]" in self._read("entry_points.txt")

    @property
    def is_editable(self) -> bool:
        return bool(self._origin.get("dir_info", {}).get("editable"))

    @property
    def source_folder(self) -> Path | None:
        """Where it was built from, if it was installed from a folder."""
        if "dir_info" not in self._origin:
            return None
        path = unquote(urlsplit(str(self._origin.get("url"))).path)
        return Path(re.sub(r"^/(?=\w:)", "", path))

    @cached_property
    def _origin(self) -> dict[str, dict[str, object]]:
        try:
            return dict(json.loads(self._read("direct_url.json") or "{}"))
        except ValueError:
            return {}

    def _read(self, name: str) -> str:
        """Another package's broken metadata must not fail a test."""
        try:
            return self._files.read_text(name) or ""
        except (OSError, ValueError):
            return ""


def installed_on(import_path: Iterable[str]) -> dict[str, Distribution]:
    """By name. As in an import, the first one found hides the rest."""
    found: dict[str, Distribution] = {}
    for folder in import_path:
        for distribution in _installed_in(folder):
            found.setdefault(distribution.name, distribution)
    return found


@cache
def _installed_in(folder: str) -> list[Distribution]:
    return [x for x in map(Distribution, metadata.distributions(path=[folder])) if x.name]
