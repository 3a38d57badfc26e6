"""Another revision's source in a scratch folder: running tests there, and proving that it ran."""

import copy
import filecmp
import glob
import json
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.util import cache_from_source
from itertools import islice, takewhile
from pathlib import Path

from msgspec.structs import replace

import pytest_numgold
from pytest_numgold.edits.diff import NOT_REBUILT, Diff, Rebuilt
from pytest_numgold.git import changed_files, export, git, ignored_in, without_repository
from pytest_numgold.rerun.protocol import Job, Rerun, Status, case_key
from pytest_numgold.results import TestRun
from pytest_numgold.runtime.imports import is_installed
from pytest_numgold.runtime.start import process_start
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.survey import goldens_in, origins_of
from pytest_numgold.versions.build import Builder
from pytest_numgold.versions.project import (
    NO_PROJECT_FILES,
    OwnCode,
    build_settings,
    is_binary,
    is_compiled_source,
)
from pytest_numgold.versions.site import sitecustomize
from pytest_numgold.versions.site.sitecustomize import Trees, is_inside

# Written by a build, as setuptools-scm does, and imported by the package.
_VERSION_FILES = ("_version.py", "version.py", "__version__.py")
# Ignored files that a build may have made from the working tree's source.
_CODE = re.compile(r"\.(py[cdi]?|so(\.\d+)*|dylib|dll|exe|o|a|ptx|cubin)$")
# Beyond these, ignored data is linked and not copied.
_MOST_COPIED_FILES, _MOST_COPIED_BYTES = 2000, 256 << 20
_LARGEST_COPIED = 1 << 20  # a variant shares larger files with its checkout
_LOG = "log"


class Checkout:
    """The process that made it deletes it, with its scratch folder."""

    def __init__(self, own: OwnCode, commit: str, scratch: Path) -> None:
        self.top, self.commit, self._own, self._scratch = (top := own.top), commit, own, scratch
        self.folder = Path(tempfile.mkdtemp(dir=scratch), top.name)
        # For tests that have another key there, by their golden's folder, its key and their case.
        self.old_keys: dict[tuple[str, str, str | None], str] = {}
        self.inputs: set[str] = set()  # the files outside it that its processes have read
        self.rebuilt = NOT_REBUILT
        package = Path(pytest_numgold.__file__).resolve().parent
        libraries = [*_library_folders(top), package, scratch]
        self._trees = Trees(str(top), str(self.folder), [*map(str, libraries)])
        self._breaches: dict[Path, Rerun] = {}
        self._log_positions: dict[Path, int] = {}
        self._lock = threading.Lock()
        export(top, commit, self.folder)
        self._ignored = ignored_in(top)
        for path in self._ignored:
            if path.name in _VERSION_FILES and (self.folder / path).parent.is_dir():
                shutil.copy(top / path, self.folder / path)
        # Before any test has added to them.
        self._files = [
            x.relative_to(self.folder)
            for x in self.folder.rglob("*")
            if x.is_symlink() or x.is_file()
        ]

    def add_products(self, builder: Builder) -> None:
        """Those of the working tree, unless compiled sources have changed. May raise BuildError."""
        is_source = partial(self._is_source, builder)
        own, changed = self._own, self._changed_sources(is_source)
        # An installed module that isn't where its source is may still be a copy of that.
        edited = {Path(file).name for file in changed_files(self.top, self.commit)}
        products = {
            place: file
            for place, file in own.products.items()
            if is_binary(file) or file.name not in edited - {"__init__.py", *_VERSION_FILES}
        }
        if changed and (builder.command or any(map(is_binary, products.values()))):
            root, theirs = own.build_root(changed[0]), products
            files = {x.as_posix() for x in self._files}
            sources = {x: (self.folder / x).read_bytes() for x in filter(is_source, files)}
            sources[""] = ascii(build_settings(self.folder / root)).encode()
            products = builder.products(own, self.commit, root, sources)
            edits = {x: self.top / x if (self.top / x).exists() else None for x in changed}
            self.rebuilt = Rebuilt(tuple(changed), {**dict.fromkeys(products), **theirs, **edits})
        for place, file in products.items():
            if not os.path.lexists(self.folder / place) and file.exists():
                _copy(file.resolve(), self.folder / place)
                self._files.append(Path(place))
                self.inputs.add(str(file))

    def _is_source(self, builder: Builder, file: str) -> bool:
        return is_compiled_source(file) or file in self._own.compiled_sources or builder.names(file)

    def _changed_sources(self, is_source: Callable[[str], bool]) -> list[str]:
        def has_changed(file: str) -> bool:
            new, old = self.top / file, self.folder / file
            if new.name == "pyproject.toml":
                return build_settings(new.parent) != build_settings(old.parent)
            return is_source(file) and not _are_equal(str(new), old)

        return list(filter(has_changed, changed_files(self.top, self.commit)))

    def diff(self, left_out: Iterable[Path]) -> Diff:
        folders = [folder.resolve() for folder in left_out]
        return Diff(self.top, self.commit, self.folder, folders, self.rebuilt)

    def take(self, files: Iterable[str]) -> None:
        """Make these files as the working tree has them."""
        known = set(self._files)
        for path in map(Path, files):
            source, target = self.top / path, self.folder / path
            if target.is_symlink() or target.is_file():
                target.unlink()
            if source.is_file() and not target.is_dir():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, target)
                self._files += [] if path in known else [path]

    def variant(self, files: Mapping[str, str | Path | None]) -> "Checkout":
        """A copy with other files: each is a text, a file to copy, or None to leave it out."""
        variant = copy.copy(self)
        variant.folder = Path(tempfile.mkdtemp(dir=self._scratch), self.top.name)
        variant._trees = Trees(str(self.top), str(variant.folder), self._trees.libraries)
        # Of what tests have left here, only the compiled modules hold for every variant.
        compiled = [x.relative_to(self.folder) for x in self._compiled() if x.exists()]
        for path in [*self._files, *compiled]:
            if path.as_posix() not in files and (self.folder / path).exists():
                _copy(self.folder / path, variant.folder / path)
        for name, content in files.items():
            target = variant.folder / name
            for stale in target.parent.glob(f"__pycache__/{glob.escape(target.stem)}.*"):
                stale.unlink()
            if content is not None:
                target.parent.mkdir(parents=True, exist_ok=True)
                source = self.top / name if (self.top / name).exists() else self.folder / name
                shutil.copy(content if isinstance(content, Path) else source, target)
            if isinstance(content, str):
                target.write_text(content, "utf-8")
        return variant

    def _compiled(self) -> Iterator[Path]:
        sources = (self.folder / path for path in self._files if path.suffix == ".py")
        return (Path(cache_from_source(source)) for source in sources)

    def delete(self) -> None:
        shutil.rmtree(self.folder.parent, ignore_errors=True)

    def place_of(self, path: str | Path) -> Path:
        return Path(self._trees.place_of(str(path)))

    def follow_renames(self, runs: list[TestRun]) -> None:
        """A golden that the base has under another key leads to the test that had it."""
        for folder in {run.goldens[1] for run in runs}:
            before = goldens_in(self.place_of(folder), skip_damage=True)
            after = goldens_in(Path(folder), skip_damage=True)
            origins = {new[0]: old for new, old in origins_of(before, after).items()}
            for run in (run for run in runs if run.goldens[1] == folder):
                if old := origins.get(path := manifest_path(run.golden)):
                    file, _, test = before[old].test.partition("::")
                    # A manifest that was moved together with its file still names the old one.
                    if Path(old[0]).parent == Path(path).parent:
                        file = run.golden.partition("::")[0]
                    self.old_keys[folder, run.golden, run.case] = f"{file}::{test}"

    def key_of(self, run: TestRun) -> str:
        old = self.old_keys.get((run.goldens[1], run.golden, run.case))
        return case_key(old, run.case) if old else run.test

    def start_folder(self, folder: Path) -> Path:
        (moved := self.place_of(folder)).mkdir(parents=True, exist_ok=True)
        return moved

    def variables(self, variables: Mapping[str, str], scratch: Path) -> dict[str, str]:
        """For a child whose own scratch folder is given."""
        trees, import_path = self._trees, variables.get("PYTHONPATH", "").split(os.pathsep)
        moved = {
            name: os.pathsep.join(map(self._moved, value.split(os.pathsep)))
            for name, value in without_repository(variables).items()
        }
        import_path = [sitecustomize.FOLDER, *map(trees.place_of, filter(None, import_path))]
        settings = [
            str(scratch / _LOG),
            self._own.modules,
            trees.top,
            trees.export,
            trees.libraries,
        ]
        return moved | {
            "PYTHONPATH": os.pathsep.join(import_path),
            sitecustomize.CHECKOUT: json.dumps(settings),
        }

    def job(self, job: Job) -> Job:
        root, goldens = self.place_of(job.folders.root), self.place_of(job.folders.goldens)
        if not goldens.is_relative_to(self.folder):  # they have no older version
            goldens = self._scratch / "no goldens"
        return replace(
            job,
            folders=job.folders._replace(root=str(root), goldens=str(goldens)),
            arguments=[self._moved(argument, always=True) for argument in job.arguments],
            import_path=[*map(self._trees.place_of, job.import_path)],
            more_files=[str(root / key.partition("::")[0]) for key in self.old_keys.values()],
        )

    def _moved(self, text: str, *, always: bool = False) -> str:
        """With an absolute path in it moved, also in --option=path and path::test."""
        option, path, test = re.split(r"^(-[\w-]+=|)(.*?)(::.*|)$", text, flags=re.S)[1:4]
        moved = self._trees.place_of(path)
        is_ours = always and not self._is_ignored(Path(moved))
        return option + moved + test if is_ours or os.path.lexists(moved) else text

    def _is_ignored(self, moved: Path) -> bool:
        return any(moved.is_relative_to(self.folder / path) for path in self._ignored)

    def add_ignored_data(self, older_than: float) -> bool:
        """What git ignores in the working tree, except for code and what tests have written.

        A file that the checkout's own tests have made by now is a result of theirs, and stays.
        Returns whether there was any data.
        """
        files, room, before = _MOST_COPIED_FILES, _MOST_COPIED_BYTES, len(self._files)
        for path in self._ignored:
            data = list(islice(self._data_in(self.top / path, older_than), files + 1))
            if is_large := len(data) > files:
                is_begun = (self.folder / path).is_dir()
                data = sorted((self.top / path).iterdir()) if is_begun else [self.top / path]
            for source in data:
                if os.path.lexists(target := self.folder / source.relative_to(self.top)):
                    continue
                with suppress(OSError):  # the revision has something else in its way
                    target.parent.mkdir(parents=True, exist_ok=True)
                    size = source.stat().st_size
                    if is_large or source.is_symlink() or size > room:
                        target.symlink_to(source)
                    elif source.is_dir():
                        target.mkdir()
                    else:
                        files, room = files - 1, room - size
                        shutil.copyfile(source, target)
                    self.inputs.add(str(source))
                    self._files.append(source.relative_to(self.top))
        return len(self._files) > before

    def _data_in(self, path: Path, older_than: float) -> Iterator[Path]:
        """With its folders, which tests may expect to write to."""
        if path.name in ("__pycache__", ".git") or not path.exists():
            return
        if path.is_dir() and not path.is_symlink():
            if self._trees.is_source(str(path)) and not any(
                (path / x).exists() for x in NO_PROJECT_FILES
            ):
                yield path
                for inner in sorted(path.iterdir()):
                    yield from self._data_in(inner, older_than)
        elif path.stat().st_mtime < older_than and not _is_code(path):
            yield path

    def breach(self, scratch: Path) -> Rerun | None:
        """Why what a child has run so far may not be this revision alone."""
        with self._lock, suppress(FileNotFoundError), (scratch / _LOG).open("rb") as log:
            log.seek(self._log_positions.get(scratch, 0))
            for line in takewhile(lambda line: line.endswith(b"\n"), log):
                self._log_positions[scratch] = self._log_positions.get(scratch, 0) + len(line)
                found, known = self._judge(*json.loads(line)), self._breaches.get(scratch)
                if found and not (known and known.status is Status.WRONG_CODE):
                    self._breaches[scratch] = Rerun(status=found[0], details=found[1])
        return self._breaches.get(scratch)

    def _judge(self, kind: str, path: str, name: str) -> tuple[Status, str] | None:
        """One entry of the log."""
        if kind == sitecustomize.UNREDIRECTED:
            problem = (
                f"it starts {path} without PYTHONPATH, which may import the working tree's code"
            )
            return (Status.UNPROVEN, problem) if self._own.distributions else None
        is_foreign = not is_inside(path, str(self._scratch))
        if (
            is_foreign
            and kind == sitecustomize.MODULE
            and name.partition(".")[0] in self._own.modules
        ):
            return Status.WRONG_CODE, f"{name} is imported from an installed copy ({path})"
        if (is_foreign and is_installed(Path(path))) or not self._trees.is_source(path):
            if is_foreign and not path.startswith(("/proc/", "/sys/", "/dev/")):
                self.inputs.add(path)
            return None
        twin = self.place_of(path)
        if kind in (sitecustomize.MODULE, sitecustomize.CODE):
            return Status.WRONG_CODE, f"the base loads {path} from the working tree"
        if kind == sitecustomize.CWD and not self._is_ignored(twin):
            return Status.UNPROVEN, f"it starts a program in the working tree ({path})"
        if Path(path).is_dir():
            return None
        self.inputs.add(path)
        is_new = twin.relative_to(self.folder).as_posix() in self._own.tracked and not twin.exists()
        is_changed = twin.is_file() and not self._is_ignored(twin) and not _are_equal(path, twin)
        if is_new or is_changed:
            return Status.UNPROVEN, f"it reads {path}, which the working tree has changed"
        return None


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir() and not source.is_symlink():
        return target.mkdir(exist_ok=True)
    if not source.is_symlink() and source.stat().st_size > _LARGEST_COPIED:
        with suppress(OSError):
            return target.hardlink_to(source)
    shutil.copy2(source, target, follow_symlinks=False)
    return None


def _are_equal(first: str, second: Path) -> bool:
    with suppress(OSError):
        return filecmp.cmp(first, second, shallow=False)
    return False


def _is_code(path: Path) -> bool:
    if _CODE.search(path.name):
        return True
    if not (path.is_file() and os.access(path, os.X_OK | os.R_OK)):
        return False
    # On some file systems every file is executable.
    with path.open("rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe"))


def _library_folders(top: Path) -> list[Path]:
    """Python's own folders, and those that `pip --target` filled."""
    targets = [x for x in map(Path, process_start().import_path) if any(x.glob("*.dist-info"))]
    folders = [x.resolve() for x in (Path(sys.prefix), Path(sys.base_prefix), *targets)]
    inside = [x for x in folders if x != top and x.is_relative_to(top)]
    return [x for x in inside if not git(top, "ls-files", "--", str(x))]
