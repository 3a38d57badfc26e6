"""Finds the libraries that a computation may have used, from their own metadata.

A reading holds every one that is installed, so that it is the same whichever tests ran before. A
record keeps only those that its recording loaded.
"""

import re
import sys
from functools import lru_cache
from pathlib import Path

from pytest_numgold.environment.distributions import Distribution, Project, installed_on
from pytest_numgold.environment.fields import HELPERS, LIBRARY, LOADED, Environment
from pytest_numgold.runtime.start import Start

# These also give the version of their module, which may name the build: "2.9.1+cu128".
_VERSIONED_MODULES = (
    *("numpy", "scipy", "torch", "jax", "jaxlib"),
    *("numba", "sklearn", "pandas", "cupy"),
)
_ARRAY_LIBRARIES = frozenset({"numpy", "torch", "jax"})
_NUMERICAL_CLASSIFIERS = (
    "Topic :: Scientific/Engineering",
    "Topic :: Multimedia",
    "Intended Audience :: Science/Research",
)
# The packages of such an extra serve development or plots, and take no part in a result.
_IDLE_EXTRA = re.compile(
    r"(^|[-_])(all|full|complete|ci|dev\w*|test\w*|docs?|documentation|examples?|bench\w*|lint\w*"
    r"|quality|typ(es|ing)|plot\w*|viz|visuali[sz]ation)($|[-_])"
)


class Libraries:
    """Knows the numerical libraries that are installed, apart from the project itself."""

    def __init__(self, start: Start, root: Path) -> None:
        project = Project(root)
        installed = installed_on(start.import_path)
        installed = {name: x for name, x in sorted(installed.items()) if not _is_test_tool(x)}
        on_arrays = _built_on_arrays(installed)
        numerical = [x for x in installed.values() if x.name in on_arrays or _may_compute(x)]
        own = [each for each in numerical if project.owns(each)]
        self._libraries = {each.name: each for each in numerical if each not in own}
        self._versioned_modules = [
            module
            for module in _VERSIONED_MODULES
            if not project.has_source_of(module)
            and not any(module in each.modules for each in own if not each.is_editable)
        ]
        self._installed: Environment = {}
        for name, library in self._libraries.items():
            self._installed[LIBRARY + name] = library.version
            if name in on_arrays and _optional_requirements(library):
                self._installed[HELPERS + name] = " ".join(self._helpers_of(library))

    def _helpers_of(self, library: Distribution) -> list[str]:
        """Return what a library may use if it is installed, as pandas does bottleneck."""
        offered = (_optional_requirements(library) - _ARRAY_LIBRARIES) & self._libraries.keys()
        # One that needs the library is its user, as xarray is of pandas.
        return sorted(x for x in offered if library.name not in self._libraries[x].requirements[""])

    def fields(self) -> Environment:
        """Return the versions of the libraries, and which of them are loaded by now."""
        loaded = (
            name
            for name, library in self._libraries.items()
            if any(module in sys.modules for module in library.modules)
        )
        fields = self._installed | {LOADED: " ".join(loaded)}
        for module in self._versioned_modules:
            if version := getattr(sys.modules.get(module), "__version__", None):
                fields[f"{module}.version"] = str(version)
        return fields


@lru_cache(maxsize=4)
def libraries_of(start: Start, root: Path) -> Libraries:
    return Libraries(start, root)


def _is_test_tool(distribution: Distribution) -> bool:
    """Tell whether it is a plugin of pytest, and no array library that ships one, like zarr."""
    needs = distribution.requirements[""]
    made_for_pytest = "pytest" in needs or distribution.name.startswith("pytest")
    return distribution.is_pytest_plugin and (made_for_pytest or not needs & _ARRAY_LIBRARIES)


def _built_on_arrays(installed: dict[str, Distribution]) -> set[str]:
    """Return the array libraries, and whatever needs one, directly or not."""
    names = set(_ARRAY_LIBRARIES)
    while True:
        more = {x for x in installed.keys() - names if installed[x].requirements[""] & names}
        if not more:
            return names
        names |= more


def _may_compute(library: Distribution) -> bool:
    """Tell whether a library computes though it needs no array library, like polars or mpmath."""
    return bool(_optional_requirements(library) & _ARRAY_LIBRARIES) or any(
        classifier.startswith(_NUMERICAL_CLASSIFIERS) for classifier in library.classifiers
    )


def _optional_requirements(library: Distribution) -> set[str]:
    wanted = (names for extra, names in library.requirements.items() if not _is_idle(extra))
    return set().union(*wanted) - library.requirements[""] - {library.name}


@lru_cache(maxsize=1024)
def _is_idle(extra: str) -> bool:
    return bool(_IDLE_EXTRA.search(extra))
