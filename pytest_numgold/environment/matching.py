"""Compares environments. A field that only one of two environments has never counts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations

from pytest_numgold.environment.fields import (
    BLAS,
    CPU_HAS_TF32,
    CUPY_TF32,
    HAS_TF32,
    HELPERS,
    LIBRARY,
    LOADED,
    NOW,
    PACKAGE,
    PROJECT,
    VARIABLE,
    XLA_AUTOTUNES,
    XLA_HOLDS_VALUE,
    Environment,
    Tf32,
    environment_id,
    remembered,
)
from pytest_numgold.runtime import fixed, subprocesses

# A drift lists the name, the recorded value and the current value of each field that differs.
Drift = list[tuple[str, str, str]]

_THREADS = ".threads"
# These pools can't always be set to a test's width.
_STUBBORN_POOLS = (*fixed.NAMES, "numba", subprocesses.POOL_NAME)
# These fields say most about a machine.
_FIRST = ("device", "gpu", "cuda.version", "cpu", BLAS)
JAX_TF32 = "jax_default_matmul_precision"
_JAX_TF32_VALUES = ("default", "high", "tensorfloat32")
# Others choose the ends of these fields' names, so those mean nothing to us.
_FREELY_NAMED = (PROJECT, PACKAGE, LIBRARY, HELPERS)

# A longer value, such as a list of flags, is shortened in a label.
_LONGEST_VALUE = 48


def differing_fields(first: Environment, second: Environment) -> list[str]:
    return [
        name
        for name, value in first.items()
        if second.get(name, value) != value
        and not name.startswith(NOW)
        and not _was_read_late(name, first, second)
        and not _was_read_late(name, second, first)
    ]


def _was_read_late(name: str, recorded: Environment, current: Environment) -> bool:
    """Tell whether a variable differs only by when it was read.

    Release 0.1, whose records name no BLAS, read variables after a conftest had set them.
    """
    return BLAS not in recorded and current.get(NOW + name) == recorded[name]


@remembered
def matches(first: Environment, second: Environment) -> bool:
    return not differing_fields(first, second)


@remembered
def usual_width(environment: Environment) -> int | None:
    """Return the width of most of the pools that can be set."""
    widths = _pool_widths(environment)
    followers = [x for name, x in widths.items() if x and name not in _STUBBORN_POOLS]
    known = followers or list(filter(None, widths.values()))
    return Counter(known).most_common(1)[0][0] if known else None


@remembered
def width_of(environment: Environment) -> int | str:
    """Return the width of every pool, or a text that also names the pools with another."""
    usual = usual_width(environment)
    widths = _pool_widths(environment)
    others = ", ".join(f"{name} {x or 'unknown'}" for name, x in widths.items() if x != usual)
    if not usual:
        return "unknown"
    return f"{usual} ({others})" if others else usual


def _pool_widths(environment: Environment) -> dict[str, int]:
    pools = sorted(filter(is_pool, environment))
    return {name.removesuffix(_THREADS): int(environment[name]) for name in pools}


def is_pool(field: str) -> bool:
    return field.endswith(_THREADS) and not field.startswith(_FREELY_NAMED)


@remembered
def drift(recorded: Environment, current: Environment) -> Drift:
    """Return what differs between two environments. The pools count as one field."""
    names = sorted(differing_fields(recorded, current), key=prominence)
    changes = []
    if any(map(is_pool, names)):
        changes.append(("width", str(width_of(recorded)), str(width_of(current))))
    for name in names:
        old, new = str(recorded[name]), str(current[name])
        if name.startswith(HELPERS):
            changes += _helper_changes(set(old.split()), set(new.split()))
        elif name.startswith(LIBRARY):
            # Use the name of its module's version, so that one upgrade is one change.
            version = f"{name.removeprefix(LIBRARY)}.version"
            if version not in names:
                changes.append((version, old, new))
        elif not is_pool(name):
            changes.append((name, old, new))
    return list(dict.fromkeys(changes))


def prominence(field: str) -> tuple[bool, str]:
    """Return a key that sorts first the fields that say most about a machine."""
    return field not in _FIRST, field


def _helper_changes(old: set[str], new: set[str]) -> Drift:
    state = {True: "installed", False: "not installed"}
    return [(name, state[name in old], state[name in new]) for name in sorted(old ^ new)]


@remembered
def is_upgrade(old: Environment, new: Environment) -> bool:
    """Tell whether two environments differ only in software.

    A project's own field never counts as software, since it may name a machine.
    """
    return all(
        name.startswith((PACKAGE, LIBRARY, HELPERS))
        or (name.endswith(".version") and not name.startswith(PROJECT))
        for name in differing_fields(old, new)
    )


def on_accelerator(environment: Environment) -> bool:
    return environment.get("device", "cpu") != "cpu"


def voids_bitwise(environment: Environment) -> bool:
    """Tell whether this value may have come from GPU kernels that were chosen by timing.

    That an earlier test has used an autotuner isn't enough, or order would decide the check.
    """
    by_xla = environment.get(XLA_AUTOTUNES) and environment.get(XLA_HOLDS_VALUE)
    return on_accelerator(environment) and bool(by_xla or environment.get("cudnn.benchmark"))


@remembered
def tf32_switches(environment: Environment) -> list[str]:
    """Return the switches that let float32 work on this hardware run in TF32."""
    device = str(environment.get("device"))
    gpu = (
        "cuda" in device
        and environment.get(HAS_TF32, True)
        and environment.get("$NVIDIA_TF32_OVERRIDE") != "0"
    )
    onednn = "xpu" in device or environment.get(CPU_HAS_TF32)
    by_torch = gpu and "cuda.version" in environment
    acts = {
        "cuda": by_torch,
        "cudnn": by_torch and environment.get("cudnn.enabled", True),
        "mkldnn": onednn,
    }
    switches = [
        name.removesuffix(".fp32_precision")
        for name, value in environment.items()
        if value == "tf32" and acts.get(name.partition(".")[0])
    ]
    by_jax = gpu and "jax.device" in environment
    if by_jax and environment.get("jax.matmul_precision") in _JAX_TF32_VALUES:
        switches.append(JAX_TF32)
    if environment.get(CUPY_TF32):
        switches.append("CUPY_TF32")
    return switches


def tf32_extent(environment: Environment) -> Tf32 | None:
    """Return what computes in TF32 here, of the work whose noise a calibration measures."""
    switches = [x for x in tf32_switches(environment) if x != "CUPY_TF32"]
    if any("matmul" in switch for switch in switches):
        return "products"
    return "convolutions" if switches else None


def completed(environment: Environment, seen: Iterable[Environment]) -> Environment:
    """Return a reading as it is stored, with all the libraries that its setup ever loaded.

    Which libraries are loaded at an assertion depends on test order; the stored bytes must not.
    """
    alike = [other for other in seen if matches(environment, other)]
    candidates: dict[str, set[str | int | bool]] = {}
    for other in alike:
        for name in other.keys() - environment.keys():
            candidates.setdefault(name, set()).add(other[name])
    agreed = {name: values.pop() for name, values in candidates.items() if len(values) == 1}
    fields = environment | agreed
    if LOADED in environment:
        loaded = {x for each in (environment, *alike) for x in str(each.get(LOADED, "")).split()}
        fields = {
            name: value
            for name, value in fields.items()
            if not name.startswith((LIBRARY, HELPERS)) or name.partition(".")[2] in loaded
        }
    return {name: fields[name] for name in sorted(fields) if not name.startswith(NOW)}


def lasting_fields(environment: Environment) -> Environment:
    """Return the fields that hold for a whole run, whichever tests it selects."""
    prefixes = (VARIABLE, LIBRARY, PACKAGE, PROJECT, "libc.", "python.")
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(prefixes) or name in ("os", "cpu", "numpy.dispatch", BLAS)
    }


def labels(environments: Sequence[Environment]) -> list[str]:
    """Name each environment by its width and device, and by what tells it from the others."""
    places = [f"width {width_of(each)} on {each['device']}" for each in environments]
    details: list[dict[str, str]] = [{} for _ in environments]
    for first, second in combinations(range(len(environments)), 2):
        if places[first] != places[second]:
            continue
        if changes := drift(environments[first], environments[second]):
            told = details[first].keys() | details[second].keys()
            # A field that is already shown keeps the labels short.
            name, old, new = min(changes, key=lambda change: change[0] not in told)
            details[first][name] = old
            details[second][name] = new
    return [place + _in_brackets(each) for place, each in zip(places, details, strict=True)]


def _in_brackets(details: dict[str, str]) -> str:
    names = sorted(details, key=prominence)
    text = ", ".join(f"{name} {_shortened(details[name]) or 'unset'}" for name in names)
    return f" ({text})" if text else ""


def _shortened(value: str) -> str:
    """Shorten a value and end it with a digest, since two long values may differ anywhere."""
    if len(value) <= _LONGEST_VALUE:
        return value
    return f"{value[: _LONGEST_VALUE - 9]}...{environment_id({'value': value})[:6]}"
