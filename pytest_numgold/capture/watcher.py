"""A watcher captures what a test can see: its calls into the project, its assertions and variables.

A trace function sees them all, so no function is wrapped. Where coverage or a debugger has set one
already, it acts as a profile function, which costs twice as much.
"""

import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from pytest_numgold.capture.arguments import (
    Arguments,
    arguments_of,
    changeable,
    has_raised,
    is_suspended,
)
from pytest_numgold.capture.graphs import is_building_graph, is_compiling
from pytest_numgold.capture.names import argument_name, variable_name
from pytest_numgold.capture.operands import dropped, operands
from pytest_numgold.capture.recorder import Recorder
from pytest_numgold.capture.sources import Side

_Listener = Callable[[FrameType, str, object], None]
_DOCTEST = re.compile(r"<doctest .*\[(\d+)\]>")
# These files of libraries hold no assertion, as far as any test has called them.
_idle_files: set[str] = set()
# A thread that an earlier test has started notes its functions here too.
_noted: dict[int, CodeType] = {}
# This trace function runs no Python. A frame has no attribute "call", so it returns None.
_ignore_call: Any = getattr


class _Call(NamedTuple):
    """This is a call that has yet to return."""

    frame: FrameType
    place: str | None = None  # the test's line, unless the call's values aren't wanted
    function: str = ""
    arguments: Arguments = ()


class Watcher:
    """This watches one test, or one fixture that tests share."""

    def __init__(
        self,
        file: str,
        side_of: Callable[[str], Side],
        recorder: Recorder,
        *,
        needs_functions: bool = True,
    ) -> None:
        """Lines of the test's own `file` are named by their number alone.

        It is faster if nobody `needs_functions`, since it then ignores the project's inner calls.
        """
        self.recorder = recorder
        self.has_compiled = False  # torch.compile may have run code without calling it
        self._file = file
        self._side_of = side_of
        self._codes: dict[int, CodeType] = {}  # hashing a code object is slow
        self._needs_functions = needs_functions
        self._traces = True
        self._listener: _Listener | None = None
        self._test_name = ""
        self._last_place: str | None = None  # of the latest result
        self._test: FrameType | None = None
        self._inside: _Call | None = None  # the outermost call into the project or an assertion
        # A library that has called the project, as an optimiser does. After its first call, only
        # what it returns counts, since the rest depends on each rounding.
        self._library: _Call | None = None

    @contextmanager
    def watching(self, test_name: str = "") -> Iterator[None]:
        """Watch a block, and the variables of the function `test_name` that it calls."""
        self._test_name = test_name
        try:
            with self._listening(self._on_event):
                yield
        finally:
            self._test = self._inside = self._library = None

    def noting(self) -> AbstractContextManager[None]:
        """Note which functions a block calls, and none of its values."""
        return self._listening(_note_function)

    @contextmanager
    def _listening(self, listener: _Listener) -> Iterator[None]:
        self._traces = sys.gettrace() is None
        kind = "trace" if self._traces else "profile"
        get, put = getattr(sys, f"get{kind}"), getattr(sys, f"set{kind}")
        before, in_threads = get(), threading.getprofile()
        threading.setprofile(_note_function)  # since other threads' calls have no fixed order
        if self._traces:
            listener = _without_idle_files(listener)
        self._listener = listener
        put(listener)
        try:
            yield
        finally:
            if get() in (listener, _ignore_call):
                put(before if callable(before) else None)  # one in C can't be set from here
            else:
                text = "the values after a debugger or a RecursionError had ended the watching"
                self.recorder.left_out[text] = None
            threading.setprofile(in_threads)
            while _noted:
                self._codes.setdefault(*_noted.popitem())

    @property
    def functions(self) -> set[tuple[str, int]]:
        """Return the file and first line of each function that ran, but for libraries'."""
        return {
            (code.co_filename, 0 if code.co_name == "<module>" else code.co_firstlineno)
            for code in list(self._codes.values())
            if self._side_of(code.co_filename) is not Side.OTHER
        }

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            if frame.f_globals.get("__file__") in _idle_files:
                return
            code = frame.f_code
            if id(code) not in self._codes:
                self._note(frame)
            if self._inside is None:
                self._on_call(frame, code)
                if self._inside and self._traces and not self._needs_functions:
                    sys.settrace(_ignore_call)
        elif event == "return":
            if self._inside and frame is self._inside.frame:
                call, self._inside = self._inside, None
                if sys.gettrace() is _ignore_call:
                    sys.settrace(self._listener)
                self._record(call, argument)
            elif self._library and frame is self._library.frame:
                call, self._library = self._library, None
                self._record(call, argument)
            elif frame is self._test:
                self._record_variables(frame)

    def _note(self, frame: FrameType) -> None:
        code = self._codes[id(frame.f_code)] = frame.f_code
        is_library = self._side_of(file := code.co_filename) is Side.OTHER
        if is_library and frame.f_globals.get("__file__") == file and not _may_assert(frame):
            _idle_files.add(file)

    def _on_call(self, frame: FrameType, code: CodeType) -> None:
        side = self._side_of_frame(frame, code)
        if side is Side.TESTS:
            if code.co_name == self._test_name and self._test is None:
                self._test = self._awaited(frame)
            return
        if code is dropped.__code__:
            self._on_dropped(frame)
            return
        is_assertion = code is operands.__code__ or _is_assertion(frame)
        if side is not Side.PROJECT and not is_assertion:
            return
        callee, caller = frame, frame.f_back
        while caller and self._side_of(caller.f_code.co_filename) is not Side.TESTS:
            callee, caller = caller, caller.f_back
        if caller is None:
            return
        if is_building_graph():
            self.has_compiled |= is_compiling()
        elif self._library and callee is self._library.frame:
            self._inside = _Call(self._awaited(frame))
            if self._library.place is None:
                self._library = _Call(callee, self._place(caller), _function_name(callee))
        elif is_assertion:
            self._on_assertion(frame, self._place(caller))
        else:
            arguments = changeable(arguments_of(frame))
            name = _function_name(frame)
            self._inside = _Call(self._awaited(frame), self._place(caller), name, arguments)
            if callee is not frame:
                self._library = _Call(self._awaited(callee))

    def _side_of_frame(self, frame: FrameType, code: CodeType) -> Side:
        """Return whose a function is. One that was generated has no file, but may have a module."""
        file = code.co_filename
        if not file.startswith("<") or file.startswith("<doctest ") or code.co_name == "<module>":
            return self._side_of(file)
        if module := frame.f_globals.get("__file__"):
            return self._side_of(module)
        caller = frame.f_back
        is_called_by_test = caller and self._side_of(caller.f_code.co_filename) is Side.TESTS
        return Side.PROJECT if is_called_by_test else Side.OTHER

    def _on_dropped(self, frame: FrameType) -> None:
        """Add the arrays of JAX that a statement gave, unless they were seen to be returned."""
        assert frame.f_back is not None
        result, place = frame.f_locals["result"], self._place(frame.f_back)
        was_seen, self._last_place = self._last_place == place, None
        jax = sys.modules.get("jax")
        if was_seen or jax is None or is_building_graph():
            return
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result)):
            self.recorder.add_result(f"{frame.f_locals['function']}() at {place}", result)

    def _on_assertion(self, frame: FrameType, place: str) -> None:
        if frame.f_code is operands.__code__:
            self._add_sides(frame.f_locals["values"], f"the assertion at {place}")
            return
        given = [value for name, value in arguments_of(frame) if name not in ("self", "cls")]
        if given and not callable(given[0]):  # unlike assert_raises, which calls the project
            self._inside = _Call(self._awaited(frame))
            # The other arguments are tolerances and messages.
            self._add_sides(given[:2], f"{frame.f_code.co_name}() at {place}")

    def _add_sides(self, sides: Sequence[Any], name: str) -> None:
        for number, side in enumerate(sides, 1):
            if type(side).__module__.startswith("_pytest."):  # as `approx` gives
                side = vars(side).get("expected")
            if type(side) is not bool and not _is_identity(side):
                self.recorder.add_result(f"side {number} of {name}", side)

    def _awaited(self, frame: FrameType) -> FrameType:
        """Ask to hear of a frame's return, which a trace function otherwise doesn't."""
        if self._traces:
            frame.f_trace = self._on_event
            frame.f_trace_lines = False
        return frame

    def _record(self, call: _Call, result: object) -> None:
        arguments, code = call.arguments, call.frame.f_code
        if call.place is None or code.co_name == "__hash__":
            return
        if code.co_name == "__new__" and type(result).__init__ is not object.__init__:
            return  # `__init__` has yet to fill the object
        if code.co_flags & inspect.CO_COROUTINE and is_suspended(call.frame):
            return
        if result is None and arguments and has_raised(call.frame):
            arguments = ()  # they may be in any state
        if code.co_name == "__init__" and arguments and arguments[0][0] == code.co_varnames[0]:
            (_, result), *arguments = arguments
        name = f"{call.function}() at {call.place}"
        if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
            name = f"an item of {name}"
        self._last_place = call.place
        self.recorder.add_result(name, result)
        for name, value in arguments:
            self.recorder.add_argument(argument_name(name, call.place), value)

    def _record_variables(self, frame: FrameType) -> None:
        for name, value in sorted(frame.f_locals.items()):
            # pytest adds variables of its own for assertions, whose names are no identifiers.
            if name.isidentifier() and not _is_identity(value):
                self.recorder.add(variable_name(name), value)

    def _place(self, caller: FrameType) -> str:
        """Name the line of a call, in the test's own file if a helper elsewhere made it."""
        frame: FrameType | None = caller
        while frame:
            file = frame.f_code.co_filename
            if example := file.startswith("<") and _DOCTEST.fullmatch(file):
                return f"example {int(example[1]) + 1}"
            if file == self._file:
                return f"line {frame.f_lineno}"
            frame = frame.f_back
        file = re.split(r"[/\\]", caller.f_code.co_filename)[-1]
        return f"{file}:{caller.f_lineno}"


def _note_function(frame: FrameType, event: str, argument: object) -> None:
    _noted[id(frame.f_code)] = frame.f_code


def _without_idle_files(listener: _Listener) -> _Listener:
    """Return a trace function that spends the least time on a library's calls, which most are."""

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        # Unlike `f_code`, the globals are read without an audit event.
        if frame.f_globals.get("__file__") in _idle_files:
            frame.f_trace_lines = False
        else:
            listener(frame, event, argument)

    return on_call


def _is_identity(value: object) -> bool:
    """Tell what `id`, `hash` or `data_ptr` gives, which repeats only in a fork."""
    return type(value) is int and 2**44 <= abs(value) <= 2**63


def _may_assert(frame: FrameType) -> bool:
    """Tell whether a frame's module is one for tests, other than pytest's own."""
    name = str(frame.f_globals.get("__name__"))
    return "test" in name and not name.startswith("_pytest.")


def _is_assertion(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    return name.startswith("assert") and name != "assert_golden" and _may_assert(frame)


def _function_name(frame: FrameType) -> str:
    """Return the name that the test calls, which a wrapper and `__init__` don't have."""
    code = frame.f_code
    if code.co_name == "__init__" and code.co_argcount:
        return type(frame.f_locals.get(code.co_varnames[0])).__name__
    if code.co_flags & inspect.CO_VARARGS:
        with suppress(StopIteration):
            enclosed = map(frame.f_locals.get, code.co_freevars)
            return next(x.__name__ for x in enclosed if type(x) is FunctionType)
    return code.co_name
