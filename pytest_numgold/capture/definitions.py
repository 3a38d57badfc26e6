"""These instruments watch edited definitions in a child: the lines that run, and all results."""

import dis
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from types import CodeType, FrameType
from typing import Any, NamedTuple

import xxhash

from pytest_numgold.capture.arguments import (
    Arguments,
    arguments_of,
    changeable,
    has_raised,
    jitted_arguments,
)
from pytest_numgold.capture.graphs import is_building_graph, is_compiling
from pytest_numgold.capture.passive import read_internals
from pytest_numgold.capture.samples import Sampler, Samples
from pytest_numgold.runtime.imports import Author, author_of
from pytest_numgold.values.attributes import name_of
from pytest_numgold.values.encoding import digest

# One definition is read for about half a second in one test. The unit is a Python scalar.
_MOST_WORK = 400_000
_WORK_OF_A_PART = 20
_BYTES_FOR_A_UNIT = 2000
_SCALARS = frozenset({bool, float, complex, type(None)})
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR")
_MISSING = object()


class Definition(NamedTuple):
    """This says where one version has an edited definition."""

    module: str
    first: int
    last: int
    variable: str | None  # the dotted name that it binds, unless it is a function or a class
    function: str | None = None  # its dotted name, if it is one whose calls are to be copied

    def holds(self, module: object, code: CodeType) -> bool:
        """Tell whether a function of a module is this definition, or lies inside it."""
        if not code.co_flags & inspect.CO_OPTIMIZED or code.co_filename.startswith("<"):
            return False
        return module == self.module and self.first <= code.co_firstlineno <= self.last


@dataclass
class Calls:
    """This is what one definition did in one test."""

    lines: set[int] = field(default_factory=set)
    count: int = 0
    total: int = 0  # the sum of a hash for each call, which doesn't depend on their order
    # These are the total and the lines after 1, 2, 4 and so on of them.
    stages: list[tuple[int, frozenset[int]]] = field(default_factory=list)
    has_returned: bool = False  # and not only raised
    work: int = 0
    is_hidden: bool = False  # not all of its results could be read
    has_effect: bool = False  # it gave a result, or had something to change
    statements: set[int] = field(default_factory=set)  # the lines that Python could have reported
    samples: Samples = field(default_factory=Samples)

    @property
    def is_cut(self) -> bool:
        return self.work > _MOST_WORK

    def add(self, values: Iterable[object]) -> None:
        """Add the result of a call, and the values that it may have changed."""
        hasher = xxhash.xxh3_64()
        for value in values:
            self.work += 1
            if type(value) in _SCALARS:
                hasher.update(repr(value).encode())
            elif type(value) is int:  # which may have too many digits for `repr`
                hasher.update(hex(value).encode())
            else:
                self._read(value, hasher)
        self.count += 1
        self.total += hasher.intdigest()
        if self.count.bit_count() == 1:
            self.stages.append((self.total, frozenset(self.lines)))

    def _read(self, value: object, hasher: Any) -> None:
        reading = read_internals(value)
        self.is_hidden |= reading.is_cut or bool(reading.unreadable)
        try:
            for path, leaf in reading.leaves.items():
                self.work += _WORK_OF_A_PART + leaf.nbytes // _BYTES_FOR_A_UNIT
                hasher.update(ascii((path, digest(leaf))).encode())
        except Exception:  # noqa: BLE001
            self.is_hidden = True

    def differs_from(self, other: "Calls") -> bool:
        """Tell whether the two had other results, as far as both were read."""
        if self.is_cut or other.is_cut:
            return any(a[0] != b[0] for a, b in zip(self.stages, other.stages, strict=False))
        return self.total != other.total

    def as_far_as(self, other: "Calls") -> "Calls":
        """Return the lines of its first calls, as far as those had the other's results."""
        alike = [a for a, b in zip(self.stages, other.stages, strict=False) if a[0] == b[0]]
        return replace(self, lines=set(alike[-1][1] if alike else ()))


@dataclass
class Observation:
    """This is what the definitions did in one test, by their numbers."""

    calls: dict[int, Calls] = field(default_factory=dict)
    mentioned: set[str] = field(default_factory=set)  # the edited variables that its code names
    on_import: dict[int, Calls] | None = None  # with the first test of each process


class _Code(NamedTuple):
    """This is what is known of a function's code."""

    code: CodeType  # which keeps its id from being used again
    number: int | None  # of the definition that it lies in
    mentioned: frozenset[str]
    stores: bool = False  # it assigns to an item, an attribute or an outer variable
    lines: frozenset[int] = frozenset()


class DefinitionWatcher:
    """This watches a whole process, so that it sees the calls on import too."""

    current: "DefinitionWatcher"

    def __init__(self, definitions: Mapping[int, Definition], sampler: Sampler) -> None:
        self._definitions = definitions
        self._sampler = sampler
        self._variables = {x.variable.split(".")[-1] for x in definitions.values() if x.variable}
        self._codes: dict[int, _Code] = {}
        self._depths = Counter[int]()
        self._observation = Observation()
        self._has_imported = False

    def __enter__(self) -> None:
        DefinitionWatcher.current = self
        sys.settrace(self._on_call)
        threading.settrace(self._on_call)

    def __exit__(self, *error: object) -> None:
        sys.settrace(None)

    def begin_test(self) -> Observation:
        on_import = None if self._has_imported else self._finish_imports()
        self._observation = Observation(on_import=on_import)
        self._depths.clear()
        self.__enter__()  # an earlier test may have set another trace function
        return self._observation

    def _finish_imports(self) -> dict[int, Calls]:
        """Import what this process's tests haven't, and read each edited variable."""
        self._has_imported = True
        calls = self._observation.calls
        for number, definition in self._definitions.items():
            with suppress(Exception):
                value: Any = import_module(definition.module)
                for name in definition.variable.split(".") if definition.variable else ():
                    value = inspect.getattr_static(value, name, _MISSING)
                if definition.variable and value is not _MISSING:
                    calls.setdefault(number, Calls(has_effect=True)).add([name_of(value), value])
        return calls

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        known = self._codes.get(id(code)) or self._learn(frame)
        if known.mentioned:
            self._observation.mentioned |= known.mentioned
        if known.number is None:
            return None
        calls = self._observation.calls.setdefault(known.number, Calls())
        definition = self._definitions[known.number]
        if code.co_firstlineno == definition.first or not self._depths[known.number]:
            calls.lines.add(code.co_firstlineno)
        if not known.lines <= calls.statements:
            calls.statements |= known.lines
        if is_building_graph():
            calls.is_hidden = True
            if is_compiling():  # which would compile the function that follows the lines
                calls.has_returned = True
                calls.lines.update(range(definition.first, definition.last + 1))
                return None
            self._sample(definition, calls, frame, jitted_arguments(frame))
            return self._follow(known.number, calls, None)
        # The results of a function inside it are its own affair, unless it has handed that out.
        is_inner = code.co_firstlineno != definition.first and self._depths[known.number] > 0
        if is_inner or calls.is_cut:
            return self._follow(known.number, calls, None)
        arguments = arguments_of(frame)
        self._sample(definition, calls, frame, arguments)
        return self._follow(known.number, calls, changeable(arguments))

    def _sample(
        self, definition: Definition, calls: Calls, frame: FrameType, given: Arguments | None
    ) -> None:
        module, path = definition.module, definition.function
        if given is not None and path and path.rpartition(".")[2] == frame.f_code.co_name:
            self._sampler.add(calls.samples, (module, path), frame, given)

    def _follow(self, number: int, calls: Calls, arguments: Arguments | None) -> Any:
        """Return the trace function for one call. Without `arguments`, it notes only the lines."""
        self._depths[number] += 1
        errors: list[BaseException] = []

        def on_event(frame: FrameType, event: str, given: Any) -> Any:
            if event == "line":
                calls.lines.add(frame.f_lineno)
            elif event == "exception":
                errors[:] = [given[1]]
            elif event == "return":
                self._depths[number] -= 1
                is_error = given is None and bool(errors) and has_raised(frame)
                calls.has_returned |= not (is_error or self._depths[number])
                if arguments is not None:
                    result = given
                    if is_error:
                        result = type(errors[0]).__name__, errors[0].args, vars(errors[0])
                    self._add_call(calls, frame, result, [value for _, value in arguments])
            return on_event

        return on_event

    def _add_call(self, calls: Calls, frame: FrameType, result: object, changed: list[Any]) -> None:
        if result is None or self._codes[id(frame.f_code)].stores:
            changed += _outer_variables(frame)
        # A function with nothing to show has its effect elsewhere, as in a file.
        calls.has_effect |= result is not None or bool(changed)
        calls.add([result, *changed])

    def _learn(self, frame: FrameType) -> _Code:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        number = None
        for each, definition in self._definitions.items():
            if definition.holds(module, code):
                number = each
        is_own = author_of(code.co_filename) is Author.PROJECT
        mentioned = frozenset(self._variables.intersection(code.co_names if is_own else ()))
        known = _Code(code, number, mentioned)
        if number is not None:
            stores = any(x.opname in _STORES for x in dis.get_instructions(code))
            lines = frozenset(line for _, _, line in code.co_lines() if line)
            known = known._replace(stores=stores, lines=lines)
        self._codes[id(code)] = known
        return known


class InTest:
    """This gives the `Observation` of one test, in a process with a `DefinitionWatcher`."""

    def __enter__(self) -> Observation:
        return DefinitionWatcher.current.begin_test()

    def __exit__(self, *error: object) -> None:
        sys.settrace(None)


def _outer_variables(frame: FrameType) -> list[object]:
    """Return the globals, enclosed variables and class attributes that a function may have set."""
    code, variables = frame.f_code, frame.f_locals
    names = sorted(code.co_names)
    values = [frame.f_globals.get(name) for name in names]
    values += [variables.get(name) for name in (*code.co_freevars, "cls")]
    values += [vars(x).get(name) for x in values if type(x) is type for name in names]
    return [x for x in values if not (x is None or inspect.ismodule(x) or _is_code(x))]


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, property | classmethod)
