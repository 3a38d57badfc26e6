"""Check out another revision, with what it needs of the working tree in order to run."""

import copy
import filecmp
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from pytest_numgold.edits.diff import NOT_REBUILT, Diff, Rebuilt, Variant
from pytest_numgold.git import changed_files, export
from pytest_numgold.results import TestRun
from pytest_numgold.runtime.start import process_start
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.survey import goldens_in, origins_of
from pytest_numgold.versions.build import Builder
from pytest_numgold.versions.copies import (
    Budget,
    Entry,
    Kind,
    Plan,
    Survey,
    folders_above,
)
from pytest_numgold.versions.project import OwnCode, Products, holds_no_project_files, is_binary
from pytest_numgold.versions.site.sitecustomize import Trees
from pytest_numgold.versions.sources import BuildSources, build_settings

# A build may have made such an ignored file from the working tree's source.
_CODE = re.compile(r"\.(py[cdi]?|so(\.\d+)*|dylib|dll|exe|o|a|ptx|cubin)$")
_PROGRAM_STARTS = (b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe")
_LARGEST_COPIED = 1 << 20  # children share the revision's larger data files
# Old code may write to any data, so a base gets far more of it than a probe: a few seconds' worth.
_DATA_BUDGET = Budget(entries=50_000, size=64 << 20)
# Of the files beyond that budget, children share one copy, up to this size and share of the disk.
_MOST_SHARED_BYTES, _MOST_SHARED_DISK = 2 << 30, 0.25


class Checkout:
    """This is a revision in a scratch folder, and the plan of a copy for its tests to run in.

    No test runs in `folder` itself, so it stays as the revision has it.
    """

    def __init__(
        self,
        own: OwnCode,
        commit: str,
        scratch: Path,
        libraries: list[str],
        exported: Path | None = None,
    ) -> None:
        """`libraries` are the folders in the working tree that aren't its source.

        It takes over the folder `exported`, if that has the revision's files already.
        """
        self.own = own
        self.top = own.top
        self.commit = commit
        self.folder = exported or Path(tempfile.mkdtemp(dir=scratch), own.top.name)
        self.packages = dict(own.packages)
        self.rebuilt = NOT_REBUILT
        # For tests that have another key there, by their golden's folder, its key and their case.
        self.old_keys: dict[tuple[str, str, str | None], str] = {}
        self.results: set[str] = set()  # the files that its own tests have written
        self._trees = Trees(str(self.top), str(self.folder), libraries)
        self._data: Plan = {}
        self._outer_links: dict[str, str] = {}
        if not exported:
            export(self.top, commit, self.folder)
        self._files = self._plan_of_export()
        self._add_bytecode(list(self._files))
        self._add(own.version_files)
        self._add_data(self._outer_links, process_start().time)

    @property
    def plan(self) -> Plan:
        return self._data | self._files

    def _plan_of_export(self) -> Plan:
        plan: Plan = {}
        for file in self.folder.rglob("*"):
            path = str(file.relative_to(self.folder))
            if file.is_symlink():
                # It leads where it would from the working tree.
                target = os.path.normpath((self.top / path).parent / file.readlink())
                if Path(target).is_relative_to(self.top):
                    plan[path] = Entry(Kind.LINK, os.path.relpath(target, (self.top / path).parent))
                else:
                    self._outer_links[path] = target
            elif file.is_dir():
                plan[path] = Entry(Kind.FOLDER)
            else:
                plan[path] = Entry(Kind.LINK if self._is_shared(path) else Kind.FILE, str(file))
        return plan

    def _add_bytecode(self, paths: Iterable[str]) -> None:
        """Add what bytecode there is of some files, which each child would otherwise compile."""
        files = {Path(x) for x in paths if x.endswith(".py") and self._files[x].kind is Kind.FILE}
        tag = sys.implementation.cache_tag
        for path in files:
            if (compiled := bytecode_of(self.folder) / f"{path}c").exists():
                place = path.parent / "__pycache__" / f"{path.stem}.{tag}.pyc"
                self._files[str(place)] = Entry(Kind.FILE, str(compiled))
        for folder in {file.parent for file in files}:
            for compiled in (self.top / folder).glob(f"__pycache__/*.{tag}*.pyc"):
                path = folder / f"{compiled.name.partition('.')[0]}.py"
                is_usable = path in files and may_be_moved(compiled.name)
                if is_usable and are_equal(self.top / path, self.folder / path):
                    shutil.copystat(self.top / path, self.folder / path)  # Python checks its time
                    place = compiled.relative_to(self.top)
                    self._files[str(place)] = Entry(Kind.FILE, str(compiled))

    def _is_shared(self, path: str) -> bool:
        if (self.folder / path).stat().st_size <= _LARGEST_COPIED or _is_code(self.folder / path):
            return False
        twin = self.top / path
        return not (twin.exists() and twin.stat().st_mtime >= process_start().time)

    def _add(self, products: Products) -> None:
        for place, file in products.items():
            path = str(Path(place))
            if path not in self._files and file.exists():
                self._files[path] = Entry(Kind.FILE, str(file))

    def add_products(self, builder: Builder, goldens: Iterable[Path] = ()) -> None:
        """Add the working tree's build if no change can bear on it, and else build the revision.

        It raises BuildError if that fails.
        """
        own = self.own
        has_binaries = own.has_compiled_sources and any(map(is_binary, own.products.values()))
        # An installed file whose source wasn't found may be a copy of any file with its name.
        copied = {x.name for x in own.built_and_installed.values() if not is_binary(x)}
        if not (builder.command or has_binaries or copied or own.products):
            return
        sources = own.build_sources(builder.command)
        left_out = [folder.resolve() for folder in goldens]
        changed = self._changed_files(left_out)
        inputs = [file for file in changed if self._bears_on_the_build(file, sources)]
        if not (builder.command or has_binaries):
            inputs = [file for file in inputs if sources.is_compiled(file) and own.products]
        inputs += [x for x in changed if Path(x).name in copied and x not in inputs]
        if not inputs:
            self._add(own.products)
            return
        root = own.build_root(inputs[0])
        build = builder.build(own, self.commit, root, self._digests(sources, copied, left_out))
        self.packages |= build.packages
        self._add(build.products)
        # A script stays an edit of its own, since the tests may import it too.
        compiled = [x for x in inputs if sources.is_compiled(x) or not x.endswith(".py")]
        files: Variant = {**dict.fromkeys(build.products), **own.products}
        for file in compiled:
            files[file] = self.top / file if (self.top / file).is_file() else None
        self.rebuilt = Rebuilt(tuple(compiled or inputs), files)

    def _changed_files(self, left_out: list[Path]) -> list[str]:
        return [
            file
            for file in changed_files(self.top, self.commit)
            if not any(map((self.top / file).is_relative_to, left_out))
            and not are_equal(self.top / file, self.folder / file)
        ]

    def _bears_on_the_build(self, file: str, sources: BuildSources) -> bool:
        new = self.top / file
        old = self.folder / file
        if new.name == "pyproject.toml":
            return build_settings(new.parent) != build_settings(old.parent)
        if file not in self.own.tracked and not old.exists():
            # Notes and outputs lie around, and a build finds a new file only by its name or kind.
            return sources.is_compiled(file) or sources.is_named(file)
        return sources.may_read(file)

    def _digests(
        self, sources: BuildSources, copied: set[str], left_out: list[Path]
    ) -> dict[str, str]:
        """Return a digest of each file of the revision that its build may read."""
        digests = {}
        for file in filter(Path.is_file, self.folder.rglob("*")):
            path = file.relative_to(self.folder).as_posix()
            if any(map((self.top / path).is_relative_to, left_out)):
                continue
            if file.name == "pyproject.toml":
                digests[path] = ascii(build_settings(file.parent))
            elif sources.may_read(path) or file.name in copied:
                digests[path] = _digest(file)
        return digests

    def diff(self, left_out: Iterable[Path]) -> Diff:
        folders = [folder.resolve() for folder in left_out]
        return Diff(self.top, self.commit, self.folder, folders, self.rebuilt)

    def take(self, files: Iterable[str]) -> None:
        """Make these files as the working tree has them."""
        taken = []
        for path in map(Path, files):
            source = self.top / path
            target = self.folder / path
            if target.is_symlink() or target.is_file():
                target.unlink()
                self._files.pop(str(path), None)
            is_own = target.resolve().is_relative_to(self.folder)  # and not behind a link
            if source.is_file() and is_own and not target.is_dir():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, target)
                self._files[str(path)] = Entry(Kind.FILE, str(target))
                taken.append(str(path))
        self._add_bytecode(taken)

    def variant(self, files: Mapping[str, str | Path | None]) -> "Checkout":
        """Return a version with other files. Each is a text, a file, or None to leave it out."""
        variant = copy.copy(self)
        variant._files = dict(self._files)
        for name, content in files.items():
            path = str(Path(name))
            if content is None:
                variant._files.pop(path, None)
                variant._drop_if_empty(path)
            else:
                kind = Kind.TEXT if isinstance(content, str) else Kind.EDIT
                variant._files[path] = Entry(kind, str(content))
        return variant

    def _drop_if_empty(self, removed: str) -> None:
        """Drop a removed file's folders, since an empty one can be imported as a package."""
        for folder in folders_above(removed):
            self._files.pop(folder, None)  # a copy makes it again for any file that is left

    def place_of(self, path: str | Path) -> Path:
        """Return where `folder` has a path of the working tree."""
        return Path(self._trees.place_of(str(path)))

    def follow_renames(self, runs: list[TestRun]) -> None:
        """Find the tests that had these runs' goldens under other keys."""
        for folder in {run.goldens[1] for run in runs}:
            before = goldens_in(self.place_of(folder), skip_damage=True)
            after = goldens_in(Path(folder), skip_damage=True)
            origins = {new[0]: old for new, old in origins_of(before, after).items()}
            for run in runs:
                path = manifest_path(run.golden)
                if run.goldens[1] != folder or path not in origins:
                    continue
                old = origins[path]
                file, _, test = before[old].test.partition("::")
                # A manifest that was moved together with its file still names the old one.
                if Path(old[0]).parent == Path(path).parent:
                    file = run.golden.partition("::")[0]
                self.old_keys[folder, run.golden, run.case] = f"{file}::{test}"

    def is_ignored(self, path: Path) -> bool:
        """Tell whether git ignores a path, which is given from the top."""
        return any(path.is_relative_to(ignored) for ignored in self.own.ignored)

    def add_ignored_data(self, older_than: float) -> bool:
        """Add what git ignores in the working tree, and tell whether there was any.

        Code is left out, and so are results: what is newer, and what its own tests have written.
        """
        return self._add_data({str(x): str(self.top / x) for x in self.own.ignored}, older_than)

    def add_untracked_data(self, path: Path) -> None:
        """Add a file or folder that a variable names, if git doesn't know of it."""
        name = path.as_posix()
        is_tracked = any(f"{file}/".startswith(f"{name}/") for file in self.own.tracked)
        if not (is_tracked or self.is_ignored(path) or str(path) in self.plan or name == "."):
            self._add_data({str(path): str(self.top / path)}, process_start().time)

    def _add_data(self, sources: dict[str, str], older_than: float) -> bool:
        def leaves_out(path: str, source: str, is_written: bool) -> bool:
            if not Path(source).is_dir():
                return is_written or path in self.results or _is_code(Path(source))
            if Path(path).name in ("__pycache__", ".git", ".pytest_cache"):
                return True
            return source in self._trees.libraries or holds_no_project_files(source)

        needed = [*self._files, *self.results]
        survey = Survey(str(self.top), older_than, needed=needed, leaves_out=leaves_out)
        data = {
            path: entry
            for path, entry in survey.plan(sources, _DATA_BUDGET).items()
            if path not in self._data and not self._is_in_the_way(path)
        }
        self._data.update(data | self._shared_copies(data))
        return bool(data)

    def _is_in_the_way(self, path: str) -> bool:
        """Tell whether the revision has a file or a link where this data needs a folder."""
        above = (self._files.get(folder) for folder in folders_above(path))
        return any(entry and entry.kind is not Kind.FOLDER for entry in above)

    def _shared_copies(self, data: Plan) -> Plan:
        """Copy large data once for all children, since a program may write through a link."""
        links = {x: Path(entry.source) for x, entry in data.items() if entry.kind is Kind.LINK}
        sizes = {x: y.stat().st_size for x, y in links.items() if y.is_absolute() and y.is_file()}
        room = min(_MOST_SHARED_BYTES, _MOST_SHARED_DISK * shutil.disk_usage(self.folder).free)
        copies = {}
        for path in sorted(sizes, key=sizes.__getitem__):
            room -= sizes[path]
            if room < 0:
                break
            shared = self.folder.parent / f"{self.folder.name}-data" / path
            with suppress(OSError):
                shared.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(links[path], shared)
                copies[path] = Entry(Kind.LINK, str(shared))
        return copies


def bytecode_of(folder: Path) -> Path:
    """Return where the edited modules of an export are compiled to, each as FILE.pyc."""
    return folder.with_name(f"{folder.name}-bytecode")


def may_be_moved(file: str) -> bool:
    """Tell any file from pytest's bytecode, which names its source. A review corrects its own."""
    return not ("-pytest-" in file and file.endswith(".pyc")) or file.endswith(".review.pyc")


def are_equal(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return filecmp.cmp(first, second, shallow=False)
    return False


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(_LARGEST_COPIED):
            digest.update(block)
    return digest.hexdigest()


def _is_code(path: Path) -> bool:
    if _CODE.search(path.name):
        return True
    if not (path.is_file() and os.access(path, os.X_OK | os.R_OK)):
        return False
    # On some file systems every file is executable.
    with path.open("rb") as file:
        return file.read(4).startswith(_PROGRAM_STARTS)
