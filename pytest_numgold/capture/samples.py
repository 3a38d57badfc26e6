"""A sample is a copy of the arguments of one real call, from which other inputs are made."""

import inspect
import io
import math
import pickle
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import cloudpickle
import xxhash

from pytest_numgold.capture.arguments import Arguments
from pytest_numgold.moved import Obstacle
from pytest_numgold.values.libraries import is_tensor

MOST_BYTES = 4 << 20  # of one sample, which holds a batch of small images
# One process copies no more than this for one function.
_MOST_SAMPLES = 200
_MOST_BYTES_IN_ALL = 8 * MOST_BYTES
_FIRST_CALLS = 4  # of each test are kept, and after those the 8th, the 16th and so on
_NEVER_CALLED_ALONE = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Call(NamedTuple):
    """This holds the arguments of one call."""

    arguments: dict[str, Any]
    positional: int  # so many of them, from the first
    defaults: dict[str, float]  # of the numbers that the caller may have left out
    records_gradients: bool = True


class Sample(NamedTuple):
    """This names the file of one call."""

    file: str
    size: int


@dataclass
class Samples:
    """This is what one test gave of one function."""

    kept: dict[int, Sample] = field(default_factory=dict)  # by the number of the call
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # of scalars, in all calls
    count: int = 0
    callers: set[str] = field(default_factory=set)  # their files
    obstacle: tuple[Obstacle, str] | None = None  # with the argument that wasn't copied


class Sampler:
    """This copies some calls of each edited function into a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._counts = Counter[tuple[str, str]]()
        self._sizes = Counter[tuple[str, str]]()

    def add(
        self, samples: Samples, function: tuple[str, str], frame: FrameType, given: Arguments
    ) -> None:
        """Note a call that has just begun. The function is named by its module and its path."""
        code = frame.f_code
        if frame.f_lineno != code.co_firstlineno or code.co_flags & _NEVER_CALLED_ALONE:
            return  # a generator has resumed
        samples.count += 1
        if frame.f_back:
            samples.callers.add(frame.f_back.f_code.co_filename)
        for name, value in given:
            if issubclass(type(value), float | int) and abs(value) < sys.float_info.max:
                low, high = samples.ranges.get(name, (math.inf, -math.inf))
                samples.ranges[name] = min(low, value), max(high, value)
        is_due = samples.count <= _FIRST_CALLS or samples.count.bit_count() == 1
        has_room = self._counts[function] < _MOST_SAMPLES
        if is_due and has_room and self._sizes[function] < _MOST_BYTES_IN_ALL:
            self._counts[function] += 1
            self._sizes[function] += self._keep(samples, _call_of(function, frame, given))

    def _keep(self, samples: Samples, call: Call) -> int:
        """Copy a call, and return how many bytes that took."""
        try:
            content = dumps(call)
        except Exception:  # noqa: BLE001
            samples.obstacle = _obstacle_in(call)
            return MOST_BYTES
        file = self._folder / f"call {xxhash.xxh3_128_hexdigest(content)}"
        file.write_bytes(content)
        samples.kept[samples.count] = Sample(str(file), len(content))
        return len(content)


def resolve(module: str, path: str) -> Any:
    """Return a function as its callers get it, but for a method's binding."""
    found: Any = import_module(module)
    for name in path.split("."):
        found = inspect.getattr_static(found, name)
    if isinstance(found, classmethod | staticmethod):
        return found.__func__
    if isinstance(found, cached_property):
        return found.func
    return found.fget if isinstance(found, property) else found


def _call_of(function: tuple[str, str], frame: FrameType, given: Arguments) -> Call:
    defaults = {}
    with suppress(Exception):
        parameters = inspect.signature(resolve(*function)).parameters.values()
        defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
    code = frame.f_code
    rest = sum(name.startswith("argument ") for name, _ in given)
    positional = code.co_argcount + rest
    if not rest:
        required = sum(name not in defaults for name in code.co_varnames[:positional])
        positional = max(required, code.co_posonlyargcount)
    numbers = {x: y for x, y in defaults.items() if type(y) in (int, float)}
    # A copy of a default such as `object()` would no longer be that default.
    arguments = {
        name: value
        for place, (name, value) in enumerate(given)
        if place < positional or name in numbers or value is not defaults.get(name, defaults)
    }
    torch = sys.modules.get("torch")
    return Call(arguments, positional, numbers, torch is None or torch.is_grad_enabled())


def _obstacle_in(call: Call) -> tuple[Obstacle, str]:
    for name, value in call.arguments.items():
        try:
            dumps(value)
        except _TooLargeError:
            return Obstacle.TOO_LARGE, name
        except Exception:  # noqa: BLE001
            return Obstacle.NO_COPY, name
    return Obstacle.TOO_LARGE, ", ".join(call.arguments)


class _TooLargeError(Exception):
    """A copy has passed its limit."""


class _LimitedBuffer(io.BytesIO):
    """This stops a pickler early, before it has copied a whole model."""

    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > MOST_BYTES:
            raise _TooLargeError
        return super().write(content)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This notes the gradients of tensors, which pickling drops."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.gradients: list[tuple[Any, Any]] = []

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) and value.is_leaf and value.grad is not None:
            self.gradients.append((value, value.grad))
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    buffer = _LimitedBuffer()
    pickler = _Pickler(buffer)
    pickler.dump(value)
    pickler.dump(list(pickler.gradients))
    return buffer.getvalue()


def load(sample: Sample) -> Call:
    """Return a new copy of a call."""
    with Path(sample.file).open("rb") as file:
        unpickler = pickle.Unpickler(file)
        call: Call = unpickler.load()
        for tensor, gradient in unpickler.load():
            tensor.grad = gradient
    return call
