"""Picks out what in an environment is most likely to explain a failure."""

import sys
from collections import Counter
from functools import lru_cache
from types import FunctionType, ModuleType

from pytest_numgold.environment.distributions import installed_on
from pytest_numgold.environment.fields import (
    Environment,
)
from pytest_numgold.environment.matching import Drift, prominence, tf32_switches
from pytest_numgold.runtime.imports import Author, author_of_module
from pytest_numgold.runtime.start import process_start

_CARD = ("device", "gpu", "jax.device")
_FLAGS: dict[str, str | bool] = {"True": True, "False": False}  # a drift holds them as text


def new_tf32_switches(environment: Environment, drift: Drift | None) -> list[str]:
    """Return the TF32 switches that are on, unless the record had them on, on the same card.

    `drift` leads from that record to `environment`. It is None where there is no record.
    """
    switches = tf32_switches(environment)
    if drift is None or any(name in _CARD for name, _, _ in drift):
        return switches
    before = tf32_switches(environment | {name: _FLAGS.get(old, old) for name, old, _ in drift})
    return [switch for switch in switches if switch not in before]


def by_suspicion(drift: Drift) -> Drift:
    """Sort a drift: the machine first, then each library by how much the project uses it."""
    installed = installed_on(process_start().import_path)
    uses = _uses(len(sys.modules))

    def rank(change: tuple[str, str, str]) -> tuple[bool, int]:
        name = change[0].removesuffix(".version")
        modules = installed[name].modules if name in installed else [name.partition(".")[0]]
        is_machine = name == "width" or not prominence(change[0])[0]
        is_setting = name == change[0] and name not in installed
        return not is_machine, -max(max(uses[x] for x in modules), is_setting)

    return sorted(drift, key=rank)


@lru_cache(maxsize=1)
def _uses(module_count: int) -> Counter[str]:
    """Count the project's modules that import each library. `module_count` is the cache's key."""
    uses = Counter[str]()
    for module in [x for x in list(sys.modules.values()) if type(x) is ModuleType]:
        if author_of_module(module) is Author.PROJECT:
            names = (
                x.__name__ if type(x) is ModuleType else x.__module__
                for x in list(vars(module).values())
                if type(x) in (ModuleType, FunctionType, type)
            )
            uses.update({str(name).partition(".")[0] for name in names})
    return uses
