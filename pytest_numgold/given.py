"""With `golden_given`, Hypothesis draws a test's inputs once, and its golden keeps them."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from pytest_numgold.assertion import assert_golden
from pytest_numgold.check.capture import Capture, stage
from pytest_numgold.check.context import Role
from pytest_numgold.check.current import RunningTest, require_test
from pytest_numgold.errors import DamagedGoldenError, GoldenError
from pytest_numgold.report import words
from pytest_numgold.report.failure import missing_text
from pytest_numgold.results import Reason
from pytest_numgold.runtime.real_open import real_files
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.names import manifest_path
from pytest_numgold.values.inputs import rebuild, take_apart
from pytest_numgold.values.leaf import Leaf, Leaves, gather
from pytest_numgold.values.walk import Flattened

__tracebackhide__ = True


# An input is shown in a failure, in a few lines.
_MOST_SHOWN_ELEMENTS = 40
_LONGEST_INPUT = 400

Test = Callable[..., Any]


class Example(NamedTuple):
    """An example is one set of inputs, taken apart as a golden stores it."""

    layout: dict[str, Any]
    leaves: Leaves

    def inputs(self) -> dict[str, Any]:
        """Return fresh objects for the test, by argument name."""
        return rebuild(self.layout, self.leaves)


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
    """Give the block one example's inputs, and name them in any error that it raises."""
    try:
        with running(test, number, example):
            yield example.inputs()
    except BaseException as error:
        with np.printoptions(threshold=_MOST_SHOWN_ELEMENTS, floatmode="unique"):
            shown = (f"{name}={value!r}" for name, value in example.inputs().items())
            inputs = ", ".join(
                words.clipped(" ".join(text.split()), _LONGEST_INPUT) for text in shown
            )
        note = f"Input of example {number}: {inputs}"
        if test.checks and not test.checks[-1].passed:
            test.checks[-1] = replace(test.checks[-1], inputs=note)
        # What add_note does from Python 3.11; pytest shows these on 3.10 as well.
        error.__dict__.setdefault("__notes__", []).append(note)
        raise


def draw(strategies: Mapping[str, Any], examples: int) -> list[Example]:
    """Draw examples with a fixed seed."""
    import hypothesis

    drawn: list[dict[str, Any]] = []

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(hypothesis.strategies.fixed_dictionaries(dict(strategies)))
    def collect(inputs: dict[str, Any]) -> None:
        drawn.append(inputs)

    collect()
    return [Example(*take_apart(inputs)) for inputs in drawn[:examples]]


def examples_for(
    test: RunningTest, arguments: Collection[str], most: int, drawn: Callable[[], list[Example]]
) -> list[Example]:
    """Return the stored examples. A recording draws those that the golden lacks."""
    settings = test.context.settings
    file = partial(test.context.files.show, manifest_path(test.key))
    try:
        stored = _stored(test, most)
    except DamagedGoldenError:
        if not settings.repairs:
            raise
        stored = []
    if stored and stored[0].layout.keys() != set(arguments):
        if not settings.regenerates:
            raise AssertionError(
                f"{file()} holds inputs for {', '.join(stored[0].layout)}, but the test now takes "
                f"{', '.join(arguments)}.\nNext: draw new ones with --regen-goldens."
            )
        stored = []
    may_draw = settings.regenerates if stored else settings.adds
    if len(stored) < most and may_draw:
        return stored + drawn()[len(stored) :]
    if not stored:
        raise AssertionError(missing_text(_inputs_name(1), file()))
    return stored


@contextmanager
def running(test: RunningTest, number: int, example: Example) -> Iterator[None]:
    """Make the assertions in the block belong to this example, and stage its inputs."""
    name = _inputs_name(number)
    test.names[name] = None
    context = test.context
    is_recorded = context.settings.commits and context.role is not Role.CHILD
    if context.staging and is_recorded and not test.is_extra_repeat:
        with real_files():
            value = Flattened(example.leaves)
            environment = context.environment(set())
            inputs = Capture(name=name, value=value, environment=environment, varies=Reason.VARIES)
            test.captures.append(stage(inputs, context.staging, test.key, example.layout))
    with test.prefixed(f"example {number}: "):
        yield
        _require_assertion(test)


def _require_assertion(test: RunningTest) -> None:
    """Fail an example that has stopped asserting, as by returning None."""
    asserted = test.prefix in test.prefixes_used
    if not asserted and not test.context.settings.regenerates and test.manifest:
        for name in test.context.owner.own_entries(test.manifest):
            if name.startswith(test.prefix):
                raise AssertionError(f"the golden has {name!r}, but this example asserted nothing")


def _inputs_name(number: int) -> str:
    return f"example {number} inputs"


def _stored(test: RunningTest, most: int) -> list[Example]:
    path = manifest_path(test.key)
    examples = []
    for number in range(1, most + 1):
        entry = test.entry(_inputs_name(number))
        if entry is None:
            break
        references = Golden(entry, test.context.folder, path).references
        leaves = {k: Leaf(gather(x.source), x.source.dtype) for k, x in references.items()}
        example = Example(entry.layout, leaves)
        try:
            example.inputs()
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
            file = test.context.files.show(path)
            raise DamagedGoldenError(file, f"has a broken layout for example {number}") from None
        examples.append(example)
    return examples
