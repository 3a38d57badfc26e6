"""`golden_given`: Hypothesis draws a test's inputs once, and its golden keeps them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, wraps
from typing import Any

import numpy as np

from pytest_numgold.assertion import assert_golden
from pytest_numgold.errors import GoldenError
from pytest_numgold.golden.examples import Example, draw, examples_for, running
from pytest_numgold.golden.running import RunningTest, require_test
from pytest_numgold.report import words
from pytest_numgold.runtime.real_open import real_files

__tracebackhide__ = True

Test = Callable[..., Any]


def golden_given(examples: int = 25, **strategies: Any) -> Callable[[Test], Test]:
    """Run the test on `examples` inputs, given as Hypothesis strategies by argument name.

    The test calls `assert_golden`, or returns the value to check. Its other arguments are
    fixtures and parameters as usual.
    """
    if isinstance(examples, bool) or not isinstance(examples, int) or examples < 1:
        raise ValueError("examples must be a positive whole number; give strategies by name")
    if not strategies:
        raise ValueError("golden_given needs a strategy, such as x=st.floats(0, 1)")
    drawn = cache(partial(draw, strategies, examples))

    def each_example() -> Iterator[AbstractContextManager[dict[str, Any]]]:
        test = require_test("a golden_given test")
        with real_files():
            stored = examples_for(test, strategies, examples, drawn)
        for number, example in enumerate(stored, 1):
            yield _running(test, number, example)
        if not test.prefixes_used:
            raise GoldenError("a golden_given test must call assert_golden or return a value")

    def decorate(function: Test) -> Test:
        signature = inspect.signature(function)
        if unknown := strategies.keys() - signature.parameters.keys():
            raise TypeError(f"{function.__name__} has no argument {', '.join(sorted(unknown))}")

        def run(*args: Any, **kwargs: Any) -> None:
            for example in each_example():
                with example as inputs:
                    _check_result(function(*args, **kwargs, **inputs))

        async def run_async(*args: Any, **kwargs: Any) -> None:
            for example in each_example():
                with example as inputs:
                    _check_result(await function(*args, **kwargs, **inputs))

        test: Any = wraps(function)(run_async if inspect.iscoroutinefunction(function) else run)
        others = [x for x in signature.parameters.values() if x.name not in strategies]
        test.__signature__ = signature.replace(parameters=others)
        test.numgold_draw = drawn
        return test  # type: ignore[no-any-return]

    return decorate


def _check_result(result: object) -> None:
    if result is not None:
        assert_golden(result)


@contextmanager
def _running(test: RunningTest, number: int, example: Example) -> Iterator[dict[str, Any]]:
    try:
        with running(test, number, example):
            yield example.inputs()
    except BaseException as error:
        with np.printoptions(threshold=40, floatmode="unique"):
            shown = (f"{name}={value!r}" for name, value in example.inputs().items())
            inputs = ", ".join(words.clipped(" ".join(text.split()), 400) for text in shown)
        note = f"Input of example {number}: {inputs}"
        # What add_note does from Python 3.11; pytest shows these on 3.10 as well.
        error.__dict__.setdefault("__notes__", []).append(note)
        raise
