"""These errands call one function in a child, apart from any test."""

import inspect
import random
import sys
import time
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.capture.arguments import changeable
from pytest_numgold.capture.definitions import Definition
from pytest_numgold.capture.passive import read_internals, read_passively
from pytest_numgold.capture.samples import MOST_BYTES, Call, Sample, load, resolve
from pytest_numgold.inputs.guards import Guard
from pytest_numgold.inputs.slots import Changes, Slots, replace_slots, slots_of
from pytest_numgold.moved import Obstacle
from pytest_numgold.noise.probes import Probe, Trial, setup_of
from pytest_numgold.runtime.gpus import gpu_started
from pytest_numgold.runtime.operators import uncompiled
from pytest_numgold.runtime.variables import started_xla_backends
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.encoding import digest
from pytest_numgold.values.libraries import arrays_in, is_tensor

RESULT = "result"

_MOST_ITEMS = 1000  # that are taken from a generator, which may have no end
_LARGEST_RESULT = 8 * MOST_BYTES

_started: set[tuple[str, str]] = set()  # the functions that this process has called


class Function(NamedTuple):
    """This says where a child finds a function, and which code it is to watch."""

    module: str
    path: str
    edited: Mapping[int, Definition] = {}  # by their numbers
    packages: Collection[str] = ()  # the project's own


@dataclass
class Outcome:
    """This is what one call gave. A path begins with `['result']` or an argument's name."""

    arrays: dict[str, Array] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    error: str | None = None  # what it raised, or how it was stopped
    is_stopped: bool = False
    obstacle: Obstacle | None = None  # the call says nothing about the function
    lines: dict[int, set[int]] = field(default_factory=dict)  # that ran, of each edited definition
    work: int = 0  # the calls and the watched lines of Python, which is alike on any machine
    seconds: float = 0.0
    has_torch: bool = False
    has_xla: bool = False
    slots: Slots = field(default_factory=dict)  # if they were asked for
    defaults: Collection[str] = ()  # the arguments that had their default

    @property
    def has_returned(self) -> bool:
        return self.error is None and self.obstacle is None


@dataclass(frozen=True)
class Attempt:
    """This errand calls a function on a new copy of a sample, with some changes."""

    function: Function
    sample: Sample
    changes: Changes = field(default_factory=dict)
    trial: Trial = Trial()  # noqa: RUF009
    is_first: bool = False  # it repeats a test's call, and lists the slots of that

    def __call__(self) -> Outcome:
        # Libraries open files as they start, which only a test's own call may make them do.
        if not self.is_first and self.function[:2] not in _started:
            Attempt(self.function, self.sample, is_first=True)()
        _started.add(self.function[:2])
        outcome = Outcome()
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            try:
                call = self.prepared()
                if self.is_first:
                    outcome.slots = slots_of(call.arguments, self.function.packages)
                    outcome.defaults = defaulted(call)
                values = self.values(call, outcome)
                _read(values, outcome)
            except Exception:  # noqa: BLE001
                outcome.obstacle = Obstacle.NO_REPEAT
        return outcome

    def prepared(self) -> Call:
        call = load(self.sample)
        replace_slots(call.arguments, self.changes, self.function.packages)
        return call

    def values(self, call: Call, outcome: Outcome) -> dict[str, Any]:
        """Make the call, and return its result and the arguments that it may have changed."""
        function = resolve(self.function.module, self.function.path)
        outcome.has_torch = "torch" in sys.modules
        _seed_generators()
        start = time.perf_counter()
        guard = Guard(allows_files=self.is_first)
        try:
            with ExitStack() as stack:
                probes = setup_of(self.trial, self.function.packages).in_tests
                for manager in (_as_in_sample(call), *probes, guard):
                    stack.enter_context(manager)
                if self.trial.probe in (Probe.PLAIN, Probe.REPEAT):
                    stack.enter_context(_watching(self.function.edited, outcome))
                result = _result_of(function, call)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # noqa: BLE001
            outcome.is_stopped = isinstance(error, MemoryError) or "allocate memory" in str(error)
            message = str(error).strip().partition("\n")[0]
            outcome.error = f"{type(error).__name__}: {message}".removesuffix(": ")
            return {}
        finally:
            outcome.seconds = time.perf_counter() - start
            if guard.has_refused:
                outcome.obstacle = Obstacle.OUTSIDE
        if started_xla_backends():
            jax = sys.modules["jax"]
            outcome.has_xla |= any(isinstance(x, jax.Array) for x in jax.tree.leaves(result))
        return dict(changeable(list(call.arguments.items()))) | {RESULT: result}


def defaulted(call: Call) -> list[str]:
    """Return the numbers of a call that it could leave out."""
    named = islice(call.arguments.items(), call.positional, None)
    return [
        x for x, y in named if type(y) is type(call.defaults.get(x, call)) and y == call.defaults[x]
    ]


def _result_of(function: Any, call: Call) -> Any:
    items = list(call.arguments.items())
    result = function(*(x for _, x in items[: call.positional]), **dict(items[call.positional :]))
    if inspect.isgenerator(result):
        result = list(islice(result, _MOST_ITEMS))
    if tensors := differentiable(result):
        sys.modules["torch"].autograd.backward(tensors, list(map(weights_for, tensors)))
    return result


def differentiable(result: Any) -> list[Any]:
    if "torch" not in sys.modules:
        return []
    return [x for _, x in arrays_in(result) if is_tensor(x) and x.grad_fn is not None]


def weights_for(tensor: Any) -> Any:
    """Return unequal weights for a backward pass. Equal ones would give a softmax no gradient."""
    weights = sys.modules["torch"].arange(tensor.numel(), device=tensor.device) % 7 + 1
    return weights.reshape(tensor.shape).to(tensor.dtype)


def _read(values: dict[str, Any], outcome: Outcome) -> None:
    size = 0
    for name, value in values.items():
        reading = read_internals(value) if type(value) is str else read_passively(value)
        for path, leaf in reading.leaves.items():
            size += leaf.nbytes
            if size > _LARGEST_RESULT:
                outcome.obstacle = Obstacle.TOO_SLOW
                return
            outcome.arrays[f"[{name!r}]{path}"] = leaf.array
            outcome.digests[f"[{name!r}]{path}"] = digest(leaf)


def _seed_generators() -> None:
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        (torch if gpu_started() else torch.default_generator).manual_seed(0)


@contextmanager
def _as_in_sample(call: Call) -> Iterator[None]:
    torch = sys.modules.get("torch")
    with uncompiled(), torch.set_grad_enabled(call.records_gradients) if torch else nullcontext():
        yield


@contextmanager
def _watching(edited: Mapping[int, Definition], outcome: Outcome) -> Iterator[None]:
    """Count the work of a call, and note the lines of the edited definitions that it runs."""
    numbers: dict[CodeType, int | None] = {}
    modules = {definition.module for definition in edited.values()}

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        outcome.work += 1
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if module not in modules:
            outcome.has_xla |= module == "jax._src.array"  # as when it is turned into a float
            return None
        if code not in numbers:
            holders = (x for x, y in edited.items() if y.holds(module, code))
            numbers[code] = next(holders, None)
        if (number := numbers[code]) is None:
            return None
        lines = outcome.lines.setdefault(number, set())
        lines.add(code.co_firstlineno)

        def on_line(frame: FrameType, event: str, argument: object) -> Any:
            outcome.work += 1
            lines.add(frame.f_lineno)
            return on_line

        return on_line

    outer = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(outer)
