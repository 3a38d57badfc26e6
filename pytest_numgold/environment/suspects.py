"""What in an environment may explain a failure, and what to do about it."""

from collections.abc import Iterable

from pytest_numgold.environment.matching import tf32_switches
from pytest_numgold.environment.record import INDUCTOR_AUTOTUNES, XLA_AUTOTUNES, Environment

# Errors of TF32's size, relative to the magnitude: it keeps 10 bits of each factor.
_TF32_ERRORS = (2.0**-10 / 50, 2.0**-10 * 8)
_FEW_ULPS = 64
_AUTOTUNER_CURES = {
    INDUCTOR_AUTOTUNES: ("torch.compile", "TORCHINDUCTOR_DETERMINISTIC=1"),
    XLA_AUTOTUNES: ("XLA", "XLA_FLAGS=--xla_gpu_autotune_level=0"),
}


def tf32_suspects(
    environment: Environment, reference: Environment | None, relative_errors: Iterable[float]
) -> list[str]:
    """The switches that may explain these errors of float32 arrays.

    `reference` is the environment that computed the expected value, where that is known.
    """
    least, most = _TF32_ERRORS
    if not any(least <= error <= most for error in relative_errors):
        return []
    same_card = reference and all(
        reference.get(name) == environment.get(name) for name in ("device", "gpu", "jax.device")
    )
    unchanged = tf32_switches(reference) if reference and same_card else []
    return [switch for switch in tf32_switches(environment) if switch not in unchanged]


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
        "If your code hasn't changed, the environment may lack what has: name a distribution in "
        "golden_packages, or return anything else from the hook pytest_numgold_environment."
    )
    return advice
