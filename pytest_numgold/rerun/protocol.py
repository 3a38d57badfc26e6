"""These are the messages between a process and its child."""

import io
import pickle
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path, PurePath
from typing import IO, Any, Literal, NamedTuple

from msgspec import Struct

from pytest_numgold.check.threads import Origin
from pytest_numgold.rerun.remote import Folders
from pytest_numgold.results import TestRun, Watched
from pytest_numgold.runtime.working_tree import as_in_working_tree, mentions_a_copy

STARTUP_SECONDS = 600  # a conftest may load a model or compile an extension

# This is what a child keeps of the values. With "nothing", it only draws the same random numbers.
Kept = Literal["nothing", "digests", "arrays"]


class Job(Struct, frozen=True, kw_only=True):
    """This is sent once, as the child starts."""

    folders: Folders
    arguments: list[str]
    options: dict[str, object]  # to set after the arguments are parsed
    import_path: list[str]
    more_files: list[str]  # to collect, besides those that the arguments name
    only_files: list[str] | None  # to collect in their place, from the root
    width: int | None  # for the pools that are fixed at the start
    reports: bool  # it checks goldens and sends pytest's reports, as a worker does
    coverage: dict[str, Any] | None
    instrument: Any  # for the whole process
    forgives: bool = False  # a test goes on past a failing assertion
    # The outermost folder of its copy of the project, and the one that this stands for.
    stands_for: tuple[str, str] | None = None
    # The folder and the variables of its sandbox, which a fork doesn't start with.
    place: tuple[Path, dict[str, str]] | None = None


class Replay(NamedTuple):
    """A child watches a test as this says."""

    original: Watched | None  # what the parent saw, if it watched the test too
    keeps: Kept


class Task(NamedTuple):
    """This asks for one test at one width."""

    test: str
    width: int | None
    next_test: str | None  # at the same width; its fixtures are kept
    instrument: Any
    replay: Replay | None = None
    errand: Callable[[], Any] | None = None  # to call in place of the test


class Status(Enum):
    """This says how a task ended."""

    PASSED = auto()  # or its reports tell
    FAILED = auto()
    NO_START = auto()
    ABSENT = auto()  # the child collected no such test
    CRASHED = auto()
    TIMED_OUT = auto()
    WRONG_WIDTH = auto()  # a fixed pool needs a new process
    WRONG_CODE = auto()  # it used code from outside its checkout
    UNPROVEN = auto()  # it may have used the working tree
    EXITED = auto()  # by pytest.exit
    INTERRUPTED = auto()


class Rerun(Struct, frozen=True, kw_only=True):
    """This answers a task."""

    status: Status = Status.PASSED
    details: str = ""
    run: TestRun | None = None
    observed: Any = None  # what the instrument gave
    reports: list[dict[str, Any]] = []  # serialised
    warnings: list[tuple[str, str, str, int]] = []
    output: str = ""
    exit_code: int | None = None


# This stands for the answer of a watched test that has repeated the session, as most do.
AS_BEFORE = Rerun()


class Farewell(NamedTuple):
    """This answers None, once the child has torn down what it set up."""

    late: list[Origin]  # the tests whose threads asserted after they had ended


class FileRequest(NamedTuple):
    """The child of a remote worker sends this, since it reaches the goldens through its parent."""

    request: tuple[Any, ...]


def case_key(golden: str, case: str | None) -> str:
    """Name a test by its golden, where its own key isn't known."""
    return f"{golden} ({case})" if case else golden


class _AnswerPickler(pickle.Pickler):
    """This gives each path into a child's copy as the working tree has it, at any depth."""

    def persistent_id(self, value: object) -> object:
        if type(value) is str or isinstance(value, PurePath):
            text = as_in_working_tree(str(value))
            if text != str(value):
                return type(value)(text)
        return None


class _AnswerUnpickler(pickle.Unpickler):
    """This takes the paths that the pickler has replaced as they come."""

    def persistent_load(self, value: object) -> object:
        return value


def pack_answer(answer: object) -> bytes:
    packed = pickle.dumps(answer)
    if not mentions_a_copy(packed):  # most don't, and a look at each string is slow
        return packed
    stream = io.BytesIO()
    _AnswerPickler(stream).dump(answer)
    return stream.getvalue()


def read_answer(stream: IO[bytes]) -> list[Rerun] | Farewell | FileRequest:
    answer: list[Rerun] | Farewell | FileRequest = _AnswerUnpickler(stream).load()
    return answer
