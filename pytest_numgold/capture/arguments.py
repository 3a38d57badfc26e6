"""These functions find the arguments of a call in its frame, and tell how it has ended."""

import dis
import inspect
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, NoneType
from typing import Any

import numpy as np

Arguments = Sequence[tuple[str, Any]]

_FIXED = (int, float, complex, str, bytes, NoneType, np.generic, type, slice)
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType)


def arguments_of(frame: FrameType) -> Arguments:
    """Return the arguments of a call that has just begun, with those in `*args` and `**kwargs`."""
    return _flattened(frame.f_code, frame.f_locals)


def _flattened(code: CodeType, variables: Mapping[str, Any]) -> Arguments:
    names = iter(code.co_varnames)
    found = [(x, variables.get(x)) for _, x in zip(range(code.co_argcount), names, strict=False)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    # A generator that resumes may have bound these names to anything.
    if code.co_flags & inspect.CO_VARARGS and type(rest := variables.get(next(names))) is tuple:
        found += [(f"argument {number}", x) for number, x in enumerate(rest, len(found) + 1)]
    found += [(name, variables.get(name)) for name in keywords]
    if code.co_flags & inspect.CO_VARKEYWORDS and type(named := variables.get(next(names))) is dict:
        found += named.items()
    return found


def jitted_arguments(frame: FrameType) -> Arguments | None:
    """Return the arrays that a function got through `jax.jit`, which hands it only tracers."""
    callers = (
        x.f_locals for x, _ in traceback.walk_stack(frame) if x.f_code.co_name == "cache_miss"
    )
    with suppress(StopIteration, KeyError, TypeError, AttributeError):
        given = next(callers)
        function = inspect.unwrap(given["fun"])
        if function.__code__ is frame.f_code and next(callers, None) is None:
            bound = inspect.signature(function).bind(*given["args"], **given["kwargs"])
            bound.apply_defaults()
            return _flattened(frame.f_code, bound.arguments)
    return None


def changeable(arguments: Arguments) -> Arguments:
    """Return the arguments that a call could change in place."""
    return [(name, value) for name, value in arguments if _may_change(value)]


def _may_change(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_may_change, value))
    return not issubclass(type(value), _FIXED + _FUNCTIONS)


def is_suspended(frame: FrameType) -> bool:
    """Tell whether a frame that is being left has only yielded."""
    return any(word in _instruction(frame) for word in ("YIELD", "RESUME"))


def has_raised(frame: FrameType) -> bool:
    """Tell whether a frame is being left by an exception."""
    return "RETURN" not in _instruction(frame) and not is_suspended(frame)


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]
