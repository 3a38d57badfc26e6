"""A watcher captures what the project returns to a test, and what the test asserts.

A trace function sees both, so no function is wrapped and no code is rewritten. Where coverage or a
debugger has set one already, it acts as a profile function, which costs twice as much.
"""

import inspect
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType, FunctionType

from pytest_numgold.capture.listings import Listing, Listings
from pytest_numgold.capture.passive import MOST_PARTS, read_passively
from pytest_numgold.capture.sources import Side
from pytest_numgold.values.encoding import digest
from pytest_numgold.values.leaf import Leaves

# Reading a value costs far more than a small call, so these bound what a loop of calls adds.
MOST_FOR_A_LINE = 1000
MOST_FOR_A_TEST = 10_000

_Listener = Callable[[FrameType, str, object], None]
_DOCTEST = re.compile(r"<doctest .*\[(\d+)\]>")
# These files of libraries hold no assertion, as far as any test has called them.
_idle_files: set[str] = set()


class Watcher:
    """This watches one test, or one fixture that tests share."""

    def __init__(
        self,
        file: str,
        side_of: Callable[[str], Side],
        listings: Listings,
        *,
        keep_arrays: bool = False,
    ) -> None:
        """Lines of the test's own `file` are named by their number alone."""
        self.listing: Listing = {}
        self.unreadable = Counter[str]()  # values, by a type in them
        self.left_out: dict[str, None] = {}  # in words
        self._file = file
        self._side_of = side_of
        self._listings = listings
        self._keep_arrays = keep_arrays
        self._codes: dict[int, CodeType] = {}  # hashing a code object is slow
        self._counts = Counter[str]()
        self._full_lines: set[tuple[int, int]] = set()
        # The outermost call into the project or an assertion, and the name of its result.
        self._inside: FrameType | None = None
        self._name: str | None = None
        # A library, such as an optimiser, that has called the project already.
        self._library: FrameType | None = None
        self._traces = True
        self._loop: tuple[FrameType, int] | None = None  # the latest call past the limits

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._traces = sys.gettrace() is None
        kind = "trace" if self._traces else "profile"
        get, put = getattr(sys, f"get{kind}"), getattr(sys, f"set{kind}")
        before, in_threads = get(), threading.getprofile()
        threading.setprofile(self._on_event_in_thread)
        listener = _without_idle_files(self._on_event) if self._traces else self._on_event
        put(listener)
        try:
            yield
        finally:
            if get() == listener:
                put(before if callable(before) else None)  # one in C can't be set from here
            else:
                self.left_out["the values after another tool had taken the review's place"] = None
            threading.setprofile(in_threads)
            self._inside = self._library = self._loop = None

    @property
    def functions(self) -> set[tuple[str, int]]:
        """Return the file and first line of each function that ran, but for libraries'."""
        return {
            (code.co_filename, 0 if code.co_name == "<module>" else code.co_firstlineno)
            for code in list(self._codes.values())
            if self._side_of(code.co_filename) is not Side.OTHER
        }

    def add_golden(self, name: str, leaves: Leaves) -> None:
        self._add(f"the golden {name!r}", leaves)

    def _on_event_in_thread(self, frame: FrameType, event: str, argument: object) -> None:
        """Note only that a function ran, since other threads' calls have no fixed order."""
        self._codes[id(frame.f_code)] = frame.f_code

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if frame.f_globals.get("__file__") in _idle_files and frame is not self._library:
            return
        if event == "call":
            code, caller = frame.f_code, frame.f_back
            if id(code) not in self._codes:
                self._note(frame)
            if self._inside is None and caller and (caller, caller.f_lasti) != self._loop:
                self._on_call(frame, code)
        elif frame is self._inside:
            if event == "return":
                self._on_return(frame, argument)
        elif frame is self._library and event == "return":
            self._library = None

    def _note(self, frame: FrameType) -> None:
        code = self._codes[id(frame.f_code)] = frame.f_code
        is_library = self._side_of(file := code.co_filename) is Side.OTHER
        if is_library and frame.f_globals.get("__file__") == file and not _is_for_tests(frame):
            _idle_files.add(file)

    def _on_call(self, frame: FrameType, code: CodeType) -> None:
        file = code.co_filename
        if code.co_name == "__init__" and file.startswith("<"):  # a dataclass has generated it
            file = frame.f_globals.get("__file__") or file
        side = self._side_of(file)
        asserted = _asserted_parameter(frame) if side is not Side.TESTS else None
        if side is not Side.PROJECT and not asserted:
            return
        callee, caller = frame, frame.f_back
        while caller and self._side_of(caller.f_code.co_filename) is not Side.TESTS:
            callee, caller = caller, caller.f_back
        if caller is None:
            return
        if asserted and callable(actual := frame.f_locals.get(asserted)):
            return  # as in assert_raises, which goes on to call the project
        self._inside = self._awaited(frame)
        self._name = None
        if callee is self._library or (id(caller.f_code), caller.f_lasti) in self._full_lines:
            return
        if not asserted:
            self._library = None if callee is frame else self._awaited(callee)
            self._name = self._name_for(_function_name(frame), caller)
        elif type(actual) is not bool:
            called = "approx" if code.co_name == "__eq__" else code.co_name
            self._read(self._name_for(called, caller), actual)

    def _awaited(self, frame: FrameType) -> FrameType:
        """Ask to hear of a frame's return, which a trace function otherwise doesn't."""
        if self._traces:
            frame.f_trace = self._on_event
            frame.f_trace_lines = False
        return frame

    def _on_return(self, frame: FrameType, value: object) -> None:
        self._inside = None
        code = frame.f_code
        if self._name and code.co_name == "__init__" and code.co_argcount:
            value = frame.f_locals.get(code.co_varnames[0])
        self._read(self._name, value)

    def _name_for(self, function: str, caller: FrameType) -> str | None:
        """Return the name of a call's value, or None if it is past the limits."""
        name = f"{function}() at {self._place(caller)}"
        self._counts[name] = number = self._counts[name] + 1
        if number <= MOST_FOR_A_LINE and len(self.listing) < MOST_FOR_A_TEST:
            return name if number == 1 else f"{name}, call {number}"
        self._loop = caller, caller.f_lasti
        self._full_lines.add((id(caller.f_code), caller.f_lasti))
        if number > MOST_FOR_A_LINE:
            self.left_out[f"the values of {name} after the first {MOST_FOR_A_LINE:,}"] = None
        else:
            self.left_out[f"the values after the first {MOST_FOR_A_TEST:,}"] = None
        return None

    def _place(self, caller: FrameType) -> str:
        """Name the line of a call, in the test's own file if a helper elsewhere made it."""
        frame: FrameType | None = caller
        while frame:
            if example := _DOCTEST.fullmatch(frame.f_code.co_filename):
                return f"example {int(example[1]) + 1}"
            if frame.f_code.co_filename == self._file:
                return f"line {frame.f_lineno}"
            frame = frame.f_back
        file = re.split(r"[/\\]", caller.f_code.co_filename)[-1]
        return f"{file}:{caller.f_lineno}"

    def _read(self, name: str | None, value: object) -> None:
        if name is None or value is None:
            return
        reading = read_passively(value)
        self.unreadable.update(reading.unreadable)
        if reading.is_cut:
            self.left_out[f"the parts of a value after the first {MOST_PARTS:,}"] = None
        if reading.leaves:
            self._add(name, reading.leaves)

    def _add(self, name: str, leaves: Leaves) -> None:
        try:
            parts = {path: digest(leaf) for path, leaf in leaves.items()}
            if self._keep_arrays:
                for path, leaf in leaves.items():
                    self._listings.put_array(parts[path], leaf.array)
            self.listing[name] = parts
        except Exception as error:  # noqa: BLE001
            self.left_out[f"a value that raised {error!r} when it was read"] = None


def _without_idle_files(listener: _Listener) -> _Listener:
    """Return a trace function that spends the least time on a library's calls, which most are."""

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        # Unlike `f_code`, the globals are read without an audit event.
        if frame.f_globals.get("__file__") in _idle_files:
            frame.f_trace_lines = False
        else:
            listener(frame, event, argument)

    return on_call


def _is_for_tests(frame: FrameType) -> bool:
    """Tell whether a frame's module may hold assertions. Of pytest's own, only one does."""
    name = str(frame.f_globals.get("__name__"))
    if name.startswith("_pytest."):
        return "approx" in frame.f_globals
    return "test" in name


def _asserted_parameter(frame: FrameType) -> str | None:
    """Return the parameter with the actual value, if this is a testing library's assertion."""
    code = frame.f_code
    if not code.co_name.startswith(("assert", "__eq__")):
        return None
    if not _is_for_tests(frame) or code.co_name == "assert_golden":
        return None
    names = (x for x in code.co_varnames[: code.co_argcount] if x not in ("self", "cls"))
    first = next(names, None)
    # That of `pytest.approx` is the only `__eq__` to call its parameter so.
    return first if code.co_name != "__eq__" or first == "actual" else None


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
