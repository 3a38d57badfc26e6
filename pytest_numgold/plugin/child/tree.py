"""Running another revision's source in place of the working tree, and proving that it ran."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import pytest_numgold
from pytest_numgold.runtime.imports import is_installed


class Tree:
    """`top` is the repository's folder, and `export` holds the other revision.

    `libraries` are folders inside `top` that aren't its source, such as a virtual environment.
    `modules` are the top-level names that its source provides.
    """

    def __init__(
        self, top: Path, scratch: Path, libraries: Sequence[Path], modules: frozenset[str]
    ) -> None:
        self.top, self.scratch, self.modules = top, scratch, modules - {pytest_numgold.__name__}
        self.export = scratch / "tree" / top.name
        self._libraries = [*libraries, Path(pytest_numgold.__file__).resolve().parent]
        self._seen: set[str] = set()
        self._problem: str | None = None

    def is_source(self, path: str | Path) -> bool:
        """Whether it lies in the working tree."""
        real = Path(path).resolve()
        return (
            real.is_relative_to(self.top)
            and not is_installed(real.relative_to(self.top))
            and not any(map(real.is_relative_to, (*self._libraries, self.scratch)))
        )

    def place_of(self, path: str | Path) -> Path:
        """Where the other revision has it."""
        if not self.is_source(path):
            return Path(path)
        return self.export / Path(path).resolve().relative_to(self.top)

    def arguments(self, arguments: Sequence[str]) -> list[str]:
        """With the absolute paths in them moved, also in --option=path and path::test."""
        moved = []
        for argument in arguments:
            option, path, test = re.split(r"^(-[\w-]+=|)(.*?)(::.*|)$", argument, flags=re.S)[1:4]
            is_path = Path(path).is_absolute()
            moved.append(f"{option}{self.place_of(path)}{test}" if is_path else argument)
        return moved

    def variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        paths = variables.get("PYTHONPATH", "").split(os.pathsep)
        moved = (str(self.place_of(x)) if Path(x).is_absolute() else x for x in paths)
        return {**variables, "PYTHONPATH": os.pathsep.join(moved)}

    def take_over_imports(self) -> None:
        """In the child, before pytest starts."""
        for index, folder in enumerate(sys.path):
            if self.is_source(folder):
                sys.path[index] = str(self.place_of(folder))
                _pass_to_subprocesses(sys.path[index])
        sys.meta_path.insert(0, _Redirection(self))
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Sees code that is loaded by its path, and so is in no module."""
        file = None
        if event == "exec" and isinstance(arguments[0], CodeType):
            file = arguments[0].co_filename
        elif event == "ctypes.dlopen":
            file = arguments[0]
        if isinstance(file, str | Path) and Path(file).is_absolute() and self.is_source(file):
            self._problem = f"the base loads {file} from the working tree"

    def wrong_code(self) -> str | None:
        """In the child: why what it ran isn't the other revision alone."""
        for name, file in self._new_modules():
            if self.is_source(file):
                self._problem = f"the base loads {name} from the working tree ({file})"
        return self._problem

    def unexportable_code(self) -> str | None:
        """In the parent: why the export can't stand in for the code that it has run."""
        for name, file in self._new_modules():
            if self.is_source(file) and file.endswith(tuple(EXTENSION_SUFFIXES)):
                self._problem = f"{name} is a compiled extension ({file})"
        return self._problem

    def _new_modules(self) -> Iterator[tuple[str, str]]:
        """Those loaded since the last call. It notes an installed copy, which is wrong for both."""
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if not isinstance(file, str) or not Path(file).is_absolute():
                continue
            is_ours = name.partition(".")[0] in self.modules
            if is_ours and not (self.is_source(file) or Path(file).is_relative_to(self.export)):
                self._problem = f"{name} is imported from an installed copy ({file})"
            yield name, file


class _Redirection(MetaPathFinder):
    """An editable install may have a finder of its own, which leads into the working tree."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (x.find_spec(name, path, target) for x in others if hasattr(x, "find_spec"))
        spec = next(filter(None, specs), None)
        if not (spec and spec.has_location and self._tree.is_source(str(spec.origin))):
            return spec
        file = self._tree.place_of(str(spec.origin))
        folder = str(file.parents[1] if spec.submodule_search_locations else file.parent)
        if not (moved := PathFinder.find_spec(name, [folder])):
            raise ModuleNotFoundError(f"the base has no module {name!r}", name=name)
        if "." not in name:
            _pass_to_subprocesses(folder)
        return moved


def _pass_to_subprocesses(folder: str) -> None:
    """There it comes before an editable install."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ["PYTHONPATH"], folder]))
