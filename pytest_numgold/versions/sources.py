"""Tell which files a build may read, and whether a binary is older than one of its sources."""

import mmap
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pytest_numgold import toml

_CODE = re.compile(
    r"\.(c|cc|cpp|cxx|h|hh|hpp|hxx|inc|inl|ipp|tpp|cu|cuh|hip|f|for|f\d\d|pyf|pyx|pxd|pxi|rs|go|zig"
    r"|s|asm|i)(\.(in|src|tp))?$|_template\.\w+$",
    re.IGNORECASE,
)
_BUILD_SCRIPT = re.compile(
    r"\.(cmake|mk)$|(^|/)(setup\.py|(gnu)?makefile|meson\.(build|options)|meson_options\.txt"
    r"|cmakelists\.txt|cargo\.(toml|lock))$",
    re.IGNORECASE,
)
# A build reads none of these, unless one of its scripts or sources names them.
_NO_PART_OF_A_BUILD = re.compile(
    r"(^|/)(tests?|docs?|examples?|benchmarks?|notebooks?|\.github|\.circleci)/"
    r"|(^|/)(test_[^/]*\.py|[^/]*_test\.py|conftest\.py|noxfile\.py|(pytest|tox|mypy)\.ini"
    r"|\.git\w+|\.[^/]*\.ya?ml|\.coveragerc|py\.typed)$|\.(pyi|ipynb|png|jpe?g|gif|svg|pdf)$"
)
# Build scripts name these, but only to describe the package.
_PROSE = re.compile(r"\.(md|rst)$|(^|/)(README|LICEN[CS]E|CHANGE(S|LOG)|AUTHORS|CITATION)[^/]*$")
# These tables of pyproject.toml say nothing of how the code is compiled.
_OTHER_TABLES = ("project", "dependency-groups")
_OTHER_TOOLS = ("pytest", "ruff", "mypy", "pyright", "black", "isort", "coverage", "codespell")

_INCLUDE = re.compile(r"""\binclude\w*!?[ (]*["'<]([^"'>\n]+)""", re.IGNORECASE)
_IMPORT = re.compile(r"(?:\bimport|\bfrom| -m) +([\w.]+)")
# A compiler puts the name of each file that it was given into the table of symbols.
_NAME_ENDING = re.compile(rb"\.(?:c|cc|cpp|cxx|cu|[fF](?:\d\d)?)\0")
_NAME = re.compile(rb"[\w.+-]+$")
_LONGEST_NAME = 100


class Stale(NamedTuple):
    """This names a binary, and a source of it that has changed since it was built."""

    binary: Path
    source: str


class BuildSources:
    """This tells which of a repository's files a build may read.

    Any file may be read, unless it is known not to be. A wrong guess in this direction costs one
    build, and in the other it would give a base the branch's own binary.
    """

    def __init__(
        self,
        top: Path,
        files: Collection[str],
        command: str | None,
        *,
        modules: Collection[str] = (),
        compiled_modules: Collection[str] = (),
    ) -> None:
        """`modules` are the places of what can be imported, and Cython or mypyc compiles some."""
        self._top = top
        self._files = files
        self._command = command or ""
        self._modules = modules
        self._compiled_modules = compiled_modules
        self._includes: dict[str, list[str]] = {}
        self._by_name: dict[str, list[str]] = {}
        for file in files:
            self._by_name.setdefault(_name(file), []).append(file)

    def is_compiled(self, file: str) -> bool:
        """Tell whether a file is known to go into the binaries, or to steer their build."""
        return is_compiled_source(file) or file in self._compiled_modules or file in self._included

    def may_read(self, file: str) -> bool:
        if self.is_compiled(file) or self.is_named(file):
            return True
        return not (
            _PROSE.search(file) or _NO_PART_OF_A_BUILD.search(file) or self._is_module(file)
        )

    def is_named(self, file: str) -> bool:
        """Tell whether the command or one of the build's scripts names a file."""
        return file in self._named_by_scripts and not _PROSE.search(file)

    def _is_module(self, file: str) -> bool:
        if not file.endswith(".py"):
            return False
        if file.removesuffix(".py") in self._modules:
            return True
        folders = map(str, PurePosixPath(file).parents)
        return any(x in self._modules or f"{x}/__init__.py" in self._files for x in folders)

    @cached_property
    def _included(self) -> set[str]:
        return self._with_includes(filter(_CODE.search, self._files))

    def _with_includes(self, sources: Iterable[str]) -> set[str]:
        found = set(sources)
        waiting = list(found)
        while waiting:
            file = waiting.pop()
            if file not in self._includes:
                paths = _INCLUDE.findall(self._text(file))
                self._includes[file] = [x for path in paths for x in self._meant_by(path, file)]
            waiting += set(self._includes[file]) - found
            found.update(self._includes[file])
        return found

    def _meant_by(self, path: str, file: str) -> list[str]:
        """Return the files that a path in `file` may stand for. One beside it comes first."""
        beside = str(PurePosixPath(file).parent / path)
        if beside in self._files:
            return [beside]
        ending = "/" + re.sub(r"^.*\./", "", path).lstrip("/")
        return [x for x in self._by_name.get(_name(path), ()) if f"/{x}".endswith(ending)]

    @cached_property
    def _named_by_scripts(self) -> set[str]:
        """Return the files that the command and the build's scripts name, directly or not."""
        scripts = [x for x in self._files if _BUILD_SCRIPT.search(x)]
        found = set(scripts)
        waiting = [("", self._command), *((x, self._text(x)) for x in scripts)]
        while waiting:
            script, text = waiting.pop()
            for file in self._named_in(script, text) - found:
                found.add(file)
                if file.endswith((".py", ".sh")) or not script:
                    waiting.append((file, self._text(file)))
        return found

    def _named_in(self, script: str, text: str) -> set[str]:
        names = set(re.findall(r"[\w.+-]+", text))
        names.update(f"{module.rpartition('.')[2]}.py" for module in _IMPORT.findall(text))
        names.discard("__init__.py")  # scripts read the version there
        files = {file for name in names for file in self._by_name.get(name, ())}
        if _name(script) in ("meson.build", "CMakeLists.txt"):
            # They list every module and test that they install, and run only scripts.
            return {x for x in files if not x.endswith(".py") or self._is_script(x)}
        return files

    def _is_script(self, file: str) -> bool:
        text = self._text(file)
        return text.startswith("#!") or "__main__" in text or "sys.argv" in text

    def _text(self, file: str) -> str:
        with suppress(OSError):
            return (self._top / file).read_text("utf-8", "replace")
        return ""

    def stale(self, binaries: Collection[Path], loaded: Collection[Path]) -> Stale | None:
        """Find a binary that is older than one of its sources. This process has `loaded` some."""
        code = self._included | {x for x in self._compiled_modules if x in self._files}
        scripts = set(filter(_BUILD_SCRIPT.search, self._files))
        times = {file: _changed_at(self._top / file) for file in code | scripts}
        if not times:
            return None
        # Every change leads to some new binary.
        newest = max(binaries, key=_changed_at)
        last = max(sorted(times), key=times.__getitem__)
        if times[last] > _changed_at(newest):
            return Stale(newest, last)
        in_use = _in_use(binaries, loaded)
        if all(times[last] <= _changed_at(binary) for binary in in_use):
            return None
        # But a build leaves alone a binary whose own sources haven't changed.
        sources = {x: self._with_includes(self._compiled_into(x, code, times)) for x in in_use}
        unclaimed = code.difference(*sources.values())
        words = set(re.findall(r"\w+", " ".join([self._command, *map(self._text, scripts)])))
        for binary in in_use:
            candidates = sources[binary]
            if not candidates and {_stem(binary), _stem(binary).removeprefix("lib")} & words:
                candidates = unclaimed
            for source in sorted(candidates):
                if times[source] > _changed_at(binary):
                    return Stale(binary, source)
        return None

    def _compiled_into(self, binary: Path, code: set[str], times: dict[str, float]) -> list[str]:
        """Return the sources that have the binary's name, or one that is written in it."""
        stems = {_stem(binary), _stem(binary).removeprefix("lib"), *_stems_in(binary)}
        by_name: dict[str, list[str]] = {}
        for file in code:
            if _stem(file) in stems:
                by_name.setdefault(_name(file), []).append(file)
        # Of several with one name, the others may belong to other binaries.
        return [self._likeliest(binary, files, times) for files in by_name.values()]

    def _likeliest(self, binary: Path, files: list[str], times: dict[str, float]) -> str:
        beside = [file for file in files if (self._top / file).parent.name == binary.parent.name]
        return min(beside or files, key=times.__getitem__)


def _in_use(binaries: Collection[Path], loaded: Collection[Path]) -> list[Path]:
    """Leave out the older binaries of one name, such as those for another version of Python."""
    by_stem: dict[str, list[Path]] = {}
    for binary in sorted(binaries):
        by_stem.setdefault(_stem(binary), []).append(binary)
    in_use = []
    for twins in by_stem.values():
        in_use += [x for x in twins if x in loaded] or [max(twins, key=_changed_at)]
    return in_use


def _stems_in(binary: Path) -> Iterator[str]:
    with (
        suppress(OSError, ValueError),  # an empty file can't be mapped
        binary.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        for end in [match.start() for match in _NAME_ENDING.finditer(content)]:
            if name := _NAME.search(content[max(end - _LONGEST_NAME, 0) : end]):
                yield _stem(name[0].decode())


def _name(file: str) -> str:
    return file.rpartition("/")[2]


def _stem(file: str | Path) -> str:
    return Path(file).name.partition(".")[0]


def _changed_at(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0


def is_compiled_source(file: str) -> bool:
    """Tell whether a file's name is that of compiled code, or of a build's script."""
    return bool(_CODE.search(file) or _BUILD_SCRIPT.search(file))


def build_settings(folder: Path) -> dict[str, Any]:
    """Return the tables of a folder's pyproject.toml that may bear on its build."""
    try:
        tables = toml.loads((folder / "pyproject.toml").read_text("utf-8"))
    except (OSError, ValueError):
        return {}
    tools = {x: y for x, y in tables.pop("tool", {}).items() if x not in _OTHER_TOOLS}
    return tools | {x: y for x, y in tables.items() if x not in _OTHER_TABLES}
