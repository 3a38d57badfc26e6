"""Defines an environment as plain data, and the name under which it is stored."""

import json
from collections.abc import Callable
from functools import wraps
from typing import Any, Literal, TypeVar, cast

import xxhash

Environment = dict[str, str | int | bool]
# TF32 is on for convolutions and recurrent layers by default, and on request for all products.
Tf32 = Literal["convolutions", "products"]
Function = TypeVar("Function", bound=Callable[..., Any])

# A field's name begins with one of these, where the rest is not ours to choose.
VARIABLE = "$"
LIBRARY = "library."  # a numerical distribution's version
HELPERS = "helpers."  # which of its optional numerical dependencies are installed
PACKAGE = "package."  # from golden_packages
PROJECT = "project."  # from the hook

# These fields depend on the tests so far. They are never compared, and never stored.
NOW = "now."
LOADED = f"{NOW}loaded"  # the libraries that have been imported
INDUCTOR_AUTOTUNES = f"{NOW}inductor.autotunes"
XLA_AUTOTUNES = f"{NOW}xla.autotunes"
XLA_HOLDS_VALUE = f"{NOW}xla.holds_value"
TUNABLE_OP_TUNES = f"{NOW}tunable_op.tunes"

TUNABLE_OP = "cuda.tunable_op"
CUPY_TF32 = "cupy.tf32"
BLAS = "numpy.blas"
HAS_TF32 = "gpu.has_tf32"
CPU_HAS_TF32 = "cpu.has_tf32"


# A dict can't be hashed, so `remembered` searches a list, which has to stay short.
_MOST_REMEMBERED = 32


def remembered(function: Function) -> Function:
    """Cache a function of environments. A run has few, and asks about them for every test."""
    recent: list[tuple[tuple[Environment, ...], Any]] = []

    @wraps(function)
    def look_up(*environments: Environment) -> Any:
        for known, result in recent:
            if known == environments:
                return result
        result = function(*environments)
        recent[:] = [(tuple(map(dict, environments)), result), *recent[: _MOST_REMEMBERED - 1]]
        return result

    return cast(Function, look_up)


@remembered
def shared(environment: Environment) -> Environment:
    """Return one copy for all the assertions that read the same."""
    return environment


@remembered
def environment_id(environment: Environment) -> str:
    """Return the digest under which an environment is stored."""
    return xxhash.xxh3_64_hexdigest(json.dumps(environment, sort_keys=True).encode())
