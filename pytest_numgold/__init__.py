"""Golden-value tests for numerical code: bitwise where possible, else within tolerance.

PYTEST_DONT_REWRITE: a child process imports this before pytest starts, which needs no warning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytest_numgold.up_to as up_to
    from pytest_numgold.accurate import assert_accurate
    from pytest_numgold.assertion import assert_golden
    from pytest_numgold.given import golden_given
    from pytest_numgold.gradients import assert_gradients
    from pytest_numgold.live import (
        assert_agrees,
        assert_batch_invariant,
        assert_reproducible,
        assert_unchanged,
    )
    from pytest_numgold.runtime.determinism import deterministic
    from pytest_numgold.runtime.pools import thread_width
    from pytest_numgold.store.folder import load_golden
    from pytest_numgold.tracing import trace
    from pytest_numgold.values.converters import register_type

__all__ = [
    "assert_accurate",
    "assert_agrees",
    "assert_batch_invariant",
    "assert_golden",
    "assert_gradients",
    "assert_reproducible",
    "assert_unchanged",
    "deterministic",
    "golden_given",
    "load_golden",
    "register_type",
    "thread_width",
    "trace",
    "up_to",
]

# pytest imports this package in every run, so NumPy waits until a name is asked for.
_HOMES = {
    "assert_accurate": "accurate",
    "assert_agrees": "live",
    "assert_batch_invariant": "live",
    "assert_golden": "assertion",
    "assert_gradients": "gradients",
    "assert_reproducible": "live",
    "assert_unchanged": "live",
    "deterministic": "runtime.determinism",
    "golden_given": "given",
    "load_golden": "store.folder",
    "register_type": "values.converters",
    "thread_width": "runtime.pools",
    "trace": "tracing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "up_to":
            return import_module(f"{__name__}.up_to")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
