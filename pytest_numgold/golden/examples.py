"""The inputs of a `golden_given` test: drawn once, then replayed from its golden."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from pytest_numgold.compare.records import Reason
from pytest_numgold.errors import DamagedGoldenError
from pytest_numgold.golden.context import Role
from pytest_numgold.golden.observation import Capture, observe
from pytest_numgold.golden.policy import Standing
from pytest_numgold.golden.running import RunningTest
from pytest_numgold.report.failure import missing_text
from pytest_numgold.runtime.real_open import real_files
from pytest_numgold.store.names import manifest_path
from pytest_numgold.values.inputs import rebuild, take_apart
from pytest_numgold.values.leaf import Leaf, Leaves, gather

__tracebackhide__ = True


class Example(NamedTuple):
    layout: dict[str, Any]
    leaves: Leaves

    def inputs(self) -> dict[str, Any]:
        return rebuild(self.layout, self.leaves)


def draw(strategies: Mapping[str, Any], examples: int) -> list[Example]:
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
    """The stored examples. A recording draws those that the golden lacks."""
    policy = test.context.policy
    file = partial(test.context.files.show, manifest_path(test.key))
    try:
        stored = _stored(test, most)
    except DamagedGoldenError:
        if not policy.replaces(Standing.DAMAGED):
            raise
        stored = []
    if stored and stored[0].layout.keys() != set(arguments):
        if not policy.replaces(Standing.CHANGED):
            raise AssertionError(
                f"{file()} holds inputs for {', '.join(stored[0].layout)}, but the test now takes "
                f"{', '.join(arguments)}.\nNext: draw new ones with --regen-goldens."
            )
        stored = []
    if len(stored) < most and policy.replaces(Standing.CHANGED if stored else Standing.ABSENT):
        return stored + drawn()[len(stored) :]
    if not stored:
        raise AssertionError(missing_text(_inputs_name(1), file()))
    return stored


@contextmanager
def running(test: RunningTest, number: int, example: Example) -> Iterator[None]:
    """Make the assertions in the block belong to this example, and stage its inputs."""
    name = _inputs_name(number)
    test.names[name] = None
    if test.context.staging and test.context.role is not Role.CHILD and not test.is_rehearsal:
        asserted = Capture(name, example.leaves, varies=Reason.VARIES)
        with real_files():
            environment = test.context.environment(set())
            staged = observe(asserted, environment, test.context.staging, test.key, example.layout)
        test.observations.append(staged)
    with test.prefixed(f"example {number}: "):
        yield
        _require_assertion(test)


def _require_assertion(test: RunningTest) -> None:
    """An example that stops asserting, by returning None for one, must not pass for that."""
    asserted = test.prefix in test.prefixes_used
    if not asserted and not test.context.policy.replaces(Standing.CHANGED) and test.manifest:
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
        references = test.context.folder.references(path, entry)
        leaves = {k: Leaf(gather(x.source), x.source.dtype) for k, x in references.items()}
        example = Example(entry.layout, leaves)
        try:
            example.inputs()
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
            file = test.context.files.show(path)
            raise DamagedGoldenError(file, f"has a broken layout for example {number}") from None
        examples.append(example)
    return examples
