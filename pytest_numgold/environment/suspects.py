"""What in an environment may explain a failure, and what to do about it."""

import sys
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from types import FunctionType, ModuleType

from pytest_numgold.environment.distributions import installed_on
from pytest_numgold.environment.fields import (
    INDUCTOR_AUTOTUNES,
    TUNABLE_OP_TUNES,
    XLA_AUTOTUNES,
    Environment,
)
from pytest_numgold.environment.matching import Drift, prominence, tf32_switches
from pytest_numgold.runtime.imports import Author, author_of
from pytest_numgold.runtime.start import process_start

# Errors of TF32's size, relative to the magnitude: it keeps 10 bits of each factor.
_TF32_ERRORS = (2.0**-10 / 50, 2.0**-10 * 8)
_CARD = ("device", "gpu", "jax.device")
_FLAGS: dict[str, str | bool] = {"True": True, "False": False}  # a drift holds them as text
_FEW_ULPS = 64
_AUTOTUNER_CURES = {
    INDUCTOR_AUTOTUNES: ("torch.compile", "TORCHINDUCTOR_DETERMINISTIC=1"),
    TUNABLE_OP_TUNES: ("TunableOp", "PYTORCH_TUNABLEOP_TUNING=0"),
    XLA_AUTOTUNES: ("XLA", "XLA_FLAGS=--xla_gpu_autotune_level=0"),
}


def new_tf32_switches(environment: Environment, drift: Drift | None) -> list[str]:
    """Those that are on here, unless the record had them on too, on the same card.

    `drift` leads from that record to `environment`. It is None where there is no record.
    """
    switches = tf32_switches(environment)
    if drift is None or any(name in _CARD for name, _, _ in drift):
        return switches
    before = tf32_switches(environment | {name: _FLAGS.get(old, old) for name, old, _ in drift})
    return [switch for switch in switches if switch not in before]


def is_of_tf32_size(relative_error: float) -> bool:
    least, most = _TF32_ERRORS
    return least <= relative_error <= most


def unseen_cause_advice(environment: Environment, errors_in_eps: Iterable[float]) -> list[str]:
    """For a bitwise failure, given each array's largest error in units of eps * magnitude."""
    if max(errors_in_eps, default=_FEW_ULPS + 1) > _FEW_ULPS:
        return []
    advice = [
        f"{tuner} chooses GPU kernels by timing, so its bits can differ between processes. "
        f"Start with {cure}, or pass bitwise=False."
        for field, (tuner, cure) in _AUTOTUNER_CURES.items()
        if environment.get(field)
    ]
    advice.append(
        "If your code hasn't changed, the cause may be missing from the environment: add a package "
        "with golden_packages, or anything else with the hook pytest_numgold_environment."
    )
    return advice


def by_suspicion(drift: Drift) -> Drift:
    """The machine first, and then each library by how many of the project's modules use it."""
    installed, uses = installed_on(process_start().import_path), _uses(len(sys.modules))

    def rank(change: tuple[str, str, str]) -> tuple[bool, int]:
        name = change[0].removesuffix(".version")
        modules = installed[name].modules if name in installed else [name.partition(".")[0]]
        is_machine = name == "width" or not prominence(change[0])[0]
        is_setting = name == change[0] and name not in installed
        return not is_machine, -max(max(uses[x] for x in modules), is_setting)

    return sorted(drift, key=rank)


@lru_cache(maxsize=1)
def _uses(module_count: int) -> Counter[str]:
    uses = Counter[str]()
    for module in [x for x in list(sys.modules.values()) if type(x) is ModuleType]:
        if author_of(vars(module).get("__file__") or "<") is Author.PROJECT:
            names = (
                x.__name__ if type(x) is ModuleType else x.__module__
                for x in list(vars(module).values())
                if type(x) in (ModuleType, FunctionType, type)
            )
            uses.update({str(name).partition(".")[0] for name in names})
    return uses
