"""Give each rerun a copy of the project, and undo what it changes outside that copy."""

import json
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pytest_numgold
from pytest_numgold.environment.distributions import Project, installed_on
from pytest_numgold.errors import GitError
from pytest_numgold.git import git, top_of, tracked_files, without_repository
from pytest_numgold.runtime.imports import is_installed
from pytest_numgold.runtime.scratch import EXCHANGE_PREFIX
from pytest_numgold.runtime.start import process_start
from pytest_numgold.versions.checkout import Checkout, are_equal, may_be_moved
from pytest_numgold.versions.copies import FOLDER, Budget, Copy, Entry, Kind, Plan, Survey
from pytest_numgold.versions.site import numgold_journal, sitecustomize
from pytest_numgold.versions.site.sitecustomize import Caches, Settings, Trees, is_inside

# A probe writes where the user's run did, and needs little else. This takes a fraction of a second.
_BUDGET = Budget(entries=3000, size=32 << 20)
# Tests reach data by paths such as ../../data, so a copy has links to the project's neighbours.
_LEVELS_ABOVE, _MOST_NEIGHBOURS = 3, 2000
# With one of these, a user has moved the cache of the library whose name it starts with.
_CACHE_VARIABLE = re.compile(
    r"([A-Z]+?)(INDUCTOR)?_(\w*(HOME|CACHE|CACHE_DIR|EXTENSIONS_DIR|DATA))"
)
_SHORT_NAMES = {"hf": "huggingface"}
_PATH_IN_ARGUMENT = re.compile(r"\A(-[\w-]+=|)(.*?)(::.*|)\Z", re.DOTALL)
_OPTIONS_WITH_WORDS = ("-k", "-m", "-p")  # such a word may also be the name of a folder


class Breach(NamedTuple):
    """This says why what a base has run may not be that version alone."""

    is_wrong_code: bool  # and not just unproven
    text: str


class Sandboxes:
    """This makes the sandboxes of one process's children, and uses each copy many times."""

    def __init__(
        self, root: Path, scratch: Path, *, goldens: Path, staging: Path | None, run_id: str | None
    ) -> None:
        """xdist's workers have one `run_id`, and share a journal by it."""
        self.root = root
        self.scratch = scratch
        self.goldens = goldens
        self.staging = staging
        # It lies outside the scratch folder, so that nothing deletes it before it is undone.
        self.journal = str(scratch.parent / f"numgold-journal-{run_id or scratch.name}")
        self.is_contested = False  # children that ran side by side have changed the same file
        self._idle: dict[Path | None, list[Copy]] = {}
        self._plans: dict[bool, Plan] = {}
        self._lock = threading.Lock()

    @cached_property
    def top(self) -> Path:
        """Return the top of the repository, or without one the project's root."""
        with suppress(GitError):
            return top_of(self.root)
        return self.root.resolve()

    @cached_property
    def libraries(self) -> list[str]:
        """Return the folders that aren't the project's source, wherever they lie."""
        folders = [Path(sys.prefix), Path(sys.base_prefix)]
        # `pip --target` fills a folder of any name.
        folders += [x for x in map(Path, process_start().import_path) if any(x.glob("*.dist-info"))]
        inner = [x.resolve() for x in folders if self.top in x.resolve().parents]
        with suppress(GitError):
            inner = [x for x in inner if not git(self.top, "ls-files", "--", str(x))]
        package = Path(pytest_numgold.__file__).resolve().parent
        caches = [x for x in self.caches.folders if self.top in Path(x).parents]
        return [*map(str, [*inner, package, self.scratch]), *caches]

    @cached_property
    def caches(self) -> Caches:
        project = Project(self.root)
        installed = installed_on(process_start().import_path).values()
        names = {each.name for each in installed if not project.owns(each)}
        names |= {name.partition("-")[0] for name in names}  # as ~/.cache/huggingface is named
        names -= {module.replace("_", "-") for module in project.modules}
        folders = [sys.pycache_prefix] if sys.pycache_prefix else []
        for variable, value in os.environ.items():
            match = _CACHE_VARIABLE.fullmatch(variable)
            library = match[1].lower() if match else ""
            if _SHORT_NAMES.get(library, library) in names and Path(value).is_absolute():
                folders.append(value)
        home = Path("~").expanduser()
        homes = [home, home / "Library/Caches", os.environ.get("XDG_CACHE_HOME", home / ".cache")]
        return Caches(
            [x for x in map(os.path.realpath, folders) if not self.top.is_relative_to(x)],
            [os.path.realpath(x) for x in (*homes, tempfile.gettempdir())],
            sorted(names),
        )

    @cached_property
    def above(self) -> Path:
        """Return the outermost folder that a copy stands for."""
        return [self.top, *self.top.parents][: _LEVELS_ABOVE + 1][-1]

    @cached_property
    def _neighbours(self) -> Plan:
        plan: Plan = {}
        for folder in (x for x in self.top.parents if x.is_relative_to(self.above)):
            with suppress(OSError):
                neighbours = list(islice(folder.iterdir(), _MOST_NEIGHBOURS + 1))
                for path in neighbours if len(neighbours) <= _MOST_NEIGHBOURS else ():
                    # A checkout below a link to a repository would count as a part of that.
                    if path.name != ".git":
                        plan[str(path.relative_to(self.above))] = Entry(Kind.LINK, str(path))
        return plan

    def open(
        self,
        scratch: Path,
        checkout: Checkout | None,
        *,
        is_base: bool,
        needed: Iterable[Path],
        variables: Mapping[str, str],
    ) -> "Sandbox":
        """Make one for the child that owns `scratch`. The `needed` paths won't be links."""
        family = checkout.folder if checkout else None
        with self._lock:
            if checkout:
                for path in self._paths_in(variables):
                    checkout.add_untracked_data(path)
            plan = checkout.plan if checkout else self._plan_of_the_tree(needed, is_base=is_base)
            inner = str(self.top.relative_to(self.above))
            plan = {os.path.normpath(f"{inner}{os.sep}{x}"): entry for x, entry in plan.items()}
            plan = self._neighbours | plan | {inner: FOLDER}
            idle = self._idle.setdefault(family, [])
            copy = idle.pop() if idle else Copy(tempfile.mkdtemp(dir=self.scratch))
            trees = Trees(str(self.top), str(Path(copy.folder, inner)), self.libraries)
        copy.make(plan)
        return Sandbox(self, copy, trees, scratch, checkout, is_base=is_base)

    def _paths_in(self, variables: Mapping[str, str]) -> list[Path]:
        """Return the paths of the working tree that the variables name, from the top."""
        trees = Trees(str(self.top), os.devnull, self.libraries)
        names = variables.keys() - {"PATH", "PYTHONPATH", "PWD", "OLDPWD"}
        places = (trees.place_of(x) for name in names for x in variables[name].split(os.pathsep))
        return [Path(x).relative_to(os.devnull) for x in places if is_inside(x, os.devnull)]

    def _plan_of_the_tree(self, needed: Iterable[Path], *, is_base: bool) -> Plan:
        """Plan a copy of the working tree. Another Python gets none of this run's results."""
        if is_base in self._plans:
            return self._plans[is_base]
        tracked: Collection[str] = ()
        with suppress(GitError):
            tracked = {str(Path(x)) for x in tracked_files(self.top)} if is_base else ()

        def leaves_out(path: str, source: str, is_written: bool) -> bool:
            if not may_be_moved(path):
                return True
            return is_base and is_written and path not in tracked and Path(source).is_file()

        paths = [Path(os.path.normpath(x)) for x in (*needed, self.root, *_loaded_files())]
        paths = [x if x.is_relative_to(self.top) else x.parent.resolve() / x.name for x in paths]
        inner = [x.relative_to(self.top) for x in paths if x.is_relative_to(self.top)]
        survey = Survey(
            str(self.top),
            process_start().time,
            needed=[str(path) for path in inner if path.name],
            linked={*self.libraries, os.path.realpath(self.goldens)} - {str(self.top)},
            leaves_out=leaves_out,
        )
        sources = {path.name: str(path) for path in self.top.iterdir()}
        self._plans[is_base] = survey.plan(sources, _BUDGET)
        return self._plans[is_base]

    def take_back(self, sandbox: "Sandbox") -> None:
        """Undo what a child has done, once all of its processes have ended."""
        self.is_contested |= numgold_journal.undo(self.journal, sandbox.holder)
        with suppress(OSError):  # a copy that can't be cleaned isn't used again
            written = [Path(sandbox.copy.folder, x) for x in sandbox.copy.clean()]
            checkout = sandbox.checkout
            with self._lock:
                if checkout:
                    inner = (x for x in written if x.is_relative_to(sandbox.folder))
                    checkout.results.update(str(x.relative_to(sandbox.folder)) for x in inner)
                self._idle[checkout.folder if checkout else None].append(sandbox.copy)

    def give_up_copies(self) -> list[str]:
        """Return the folders of the copies that no child uses, which are then used no more."""
        with self._lock:
            folders = [copy.folder for copies in self._idle.values() for copy in copies]
            self._idle = {family: [] for family in self._idle}
        return folders

    def close(self) -> None:
        numgold_journal.close(self.journal, self.scratch.name)
        if sys.pycache_prefix:
            bytecode = Path(sys.pycache_prefix, *self.scratch.parts[1:])
            shutil.rmtree(bytecode, ignore_errors=True)


class Sandbox:
    """One child runs in this, on a copy of the working tree or of a checkout."""

    def __init__(
        self,
        owner: Sandboxes,
        copy: Copy,
        trees: Trees,
        scratch: Path,
        checkout: Checkout | None,
        *,
        is_base: bool,
    ) -> None:
        self.copy = copy
        self.checkout = checkout
        self.folder = Path(trees.copy)
        self.holder = f"{owner.scratch.name}-{scratch.name}"
        self._owner = owner
        self._trees = trees
        self._scratch = scratch
        self._log = scratch / "log" if is_base else None
        self._log_position = 0
        self._breach: Breach | None = None

    @property
    def stands_for(self) -> tuple[str, str]:
        """Return the outermost folder of the copy, and the user's folder that it stands for."""
        return self.copy.folder, str(self._owner.above)

    def place_of(self, path: str | Path) -> Path:
        """Return where the copy has a path of the working tree, and any other path as it is."""
        return Path(self._trees.place_of(str(path)))

    def start_folder(self, folder: Path) -> Path:
        place = self.place_of(folder)
        place.mkdir(parents=True, exist_ok=True)
        return place

    def import_path(self, folders: Sequence[str]) -> list[str]:
        return self._trees.import_path(folders)

    def arguments(self, arguments: Sequence[str], start: Path) -> list[str]:
        """Move the paths in pytest's arguments, also in --option=path and in path::test."""
        is_outside = self.place_of(start) == start
        moved = []
        for before, argument in zip(["", *arguments], arguments, strict=False):
            option, path, test = _PATH_IN_ARGUMENT.findall(argument)[0]
            is_path = path and before not in _OPTIONS_WITH_WORDS
            if is_outside and is_path and os.path.lexists(start / path):
                place = self.place_of(start / path)
                path = str(place) if place.is_relative_to(self.folder) else path
            moved.append(option + self._trees.place_of(path) + test)
        return moved

    def variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        moved = self._trees.variables(without_repository(variables))
        import_path = filter(None, [sitecustomize.FOLDER, moved.get("PYTHONPATH")])
        moved["PYTHONPATH"] = os.pathsep.join(import_path)
        moved[sitecustomize.SANDBOX] = json.dumps(self._settings)
        if self.checkout:
            moved[sitecustomize.CHECKOUT] = self.checkout.commit
        return moved

    @cached_property
    def _settings(self) -> Settings:
        owner = self._owner
        folders = [self.copy.folder, str(self._scratch), owner.journal]
        own_folders = [os.path.realpath(x) + os.sep for x in folders]
        own_folders.append(str(owner.scratch.parent / EXCHANGE_PREFIX))
        staging = os.path.realpath(owner.staging) if owner.staging else None
        if staging:
            own_folders.append(staging + os.sep)
        return Settings(
            trees=self._trees,
            caches=owner.caches,
            packages=self._packages if self.checkout else None,
            log=str(self._log) if self._log else None,
            own_folders=own_folders,
            staging=staging,
            journal=(owner.journal, self.holder, str(owner.scratch / "saved")),
            run_started=process_start().time,
            child_started=time.time(),
        )

    @cached_property
    def _packages(self) -> dict[str, str]:
        packages = self.checkout.packages if self.checkout else {}
        return {name.replace("/", "."): place for name, place in packages.items()}

    def breach(self) -> Breach | None:
        """Judge what a base has logged so far."""
        if not (self._log and self._log.exists()):
            return None
        with self._log.open("rb") as log:
            log.seek(self._log_position)
            for line in log:
                if not line.endswith(b"\n"):  # a process is still writing it
                    break
                self._log_position += len(line)
                if not (self._breach and self._breach.is_wrong_code):
                    self._breach = self._judge(*json.loads(line)) or self._breach
        return self._breach

    def _judge(self, kind: str, path: str, name: str) -> Breach | None:
        if kind == sitecustomize.RESULT:
            if is_inside(path, str(self._owner.scratch)):
                return None
            cure = "Keep results in tmp_path, or write it before the run"
            return Breach(False, f"it reads {path}, which this run has written. {cure}")
        if not (checkout := self.checkout):
            return None
        if kind == sitecustomize.UNREDIRECTED:
            text = f"it starts {path} without PYTHONPATH, which may import the working tree's code"
            return Breach(False, text) if checkout.own.distributions else None
        is_own = kind == sitecustomize.MODULE and any(
            f"{name}.".startswith(f"{package}.") for package in self._packages
        )
        if is_own and not is_inside(path, str(self._owner.scratch)):
            return Breach(True, f"{name} is imported from an installed copy ({path})")
        if is_installed(Path(path)) or not self._trees.is_source(path):
            return None
        return self._judge_working_tree(checkout, kind, Path(path).resolve())

    def _judge_working_tree(self, checkout: Checkout, kind: str, file: Path) -> Breach | None:
        if kind in (sitecustomize.MODULE, sitecustomize.CODE):
            return Breach(True, f"the base loads {file} from the working tree")
        path = file.relative_to(checkout.top)
        if checkout.is_ignored(path):
            return None
        if kind == sitecustomize.CWD:
            return Breach(False, f"it starts a program in the working tree ({file})")
        twin = self.folder / path
        is_added = path.as_posix() in checkout.own.tracked and not twin.exists()
        if is_added or (twin.is_file() and not are_equal(file, twin)):
            return Breach(False, f"it reads {file}, which the working tree has changed")
        return None


def _loaded_files() -> list[Path]:
    modules = [x for x in list(sys.modules.values()) if type(x) is ModuleType]
    files = (vars(module).get("__file__") for module in modules)
    return [Path(x) for x in files if isinstance(x, str) and "-packages" not in x]
