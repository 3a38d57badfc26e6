"""Decisions about environment records. Fields that only one of two records has never count."""

from collections import Counter
from collections.abc import Iterable

from pytest_numgold.environment.record import Environment

_THREADS = ".threads"
_STUBBORN_POOLS = ("xla", "numba", "accelerate")
_FIRST = ("device", "gpu", "cuda.version", "cpu")


def differing_fields(first: Environment, second: Environment) -> list[str]:
    return [name for name, value in first.items() if second.get(name, value) != value]


def matches(first: Environment, second: Environment) -> bool:
    return first == second or not differing_fields(first, second)


def usual_width(environment: Environment) -> int | None:
    """That of most of the pools that can be set."""
    widths = _pool_widths(environment)
    followers = [width for name, width in widths.items() if name not in _STUBBORN_POOLS]
    return Counter(followers or widths.values()).most_common(1)[0][0] if widths else None


def width_of(environment: Environment) -> int | str:
    """The width of every pool, or text that also names the pools with another."""
    usual, widths = usual_width(environment), _pool_widths(environment)
    others = ", ".join(f"{name} {width}" for name, width in widths.items() if width != usual)
    return f"{usual} ({others})" if others else usual or "unknown"


def _pool_widths(environment: Environment) -> dict[str, int]:
    pools = sorted(name for name in environment if name.endswith(_THREADS))
    return {name.removesuffix(_THREADS): int(environment[name]) for name in pools}


def drift(recorded: Environment, current: Environment) -> list[tuple[str, str, str]]:
    """Name, recorded value and current value of what differs; the pools count as one field."""
    names = differing_fields(recorded, current)
    names.sort(key=lambda name: (name not in _FIRST, name))
    changes = [(x, str(recorded[x]), str(current[x])) for x in names if not x.endswith(_THREADS)]
    if len(changes) < len(names):
        changes.insert(0, ("width", str(width_of(recorded)), str(width_of(current))))
    return changes


def is_upgrade(old: Environment, new: Environment) -> bool:
    """Whether two records differ in nothing but the versions of software."""
    return all(
        name.endswith(".version") or name.startswith(("package.", "project."))
        for name in differing_fields(old, new)
    )


def on_accelerator(environment: Environment) -> bool:
    return environment.get("device", "cpu") != "cpu"


def voids_bitwise(environment: Environment) -> bool:
    """Whether bits can't be expected to repeat even in this very environment."""
    return on_accelerator(environment) and bool(environment.get("cudnn.benchmark"))


def tf32_switches(environment: Environment) -> list[str]:
    """The switches that let float32 work on this device run in TF32."""
    gpu = "cuda" in str(environment.get("device")) and (
        environment.get("$NVIDIA_TF32_OVERRIDE") != "0"
    )
    return [
        name.removesuffix(".fp32_precision")
        for name, value in environment.items()
        if value == "tf32" and name.endswith(".fp32_precision") and (gpu or "mkldnn" in name)
    ]


def completed(environment: Environment, seen: Iterable[Environment]) -> Environment:
    """With the fields of libraries that the same process setup loaded at other moments.

    Which libraries are loaded at an assertion depends on test order; the stored bytes must not.
    """
    candidates: dict[str, set[str | int | bool]] = {}
    for other in seen:
        if matches(environment, other):
            for name in other.keys() - environment.keys():
                candidates.setdefault(name, set()).add(other[name])
    agreed = {name: values.pop() for name, values in candidates.items() if len(values) == 1}
    return dict(sorted((environment | agreed).items()))
