"""What a run finds out about its tests. Plain data, which crosses processes. Imports no NumPy."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import Struct

from pytest_numgold.compare.differences import Difference
from pytest_numgold.compare.findings import Explanation
from pytest_numgold.environment.fields import Environment

if TYPE_CHECKING:
    from pytest_numgold.store.staged import StagedCapture


class Reason(Enum):
    """Why a check was bitwise, or by tolerance."""

    NOT_COMPARED = ""
    RECORDED = "this environment is recorded"
    UNRECORDED = "this environment isn't recorded"
    UNRECORDED_CASE = "this case isn't recorded"
    UNUSABLE_RECORD = "no record of it can be used"
    BASE = "--golden-against"
    ACCEPTING = "--accept-goldens"
    OUTDATED = "a change was accepted since this environment was recorded"
    FORCED_BITWISE = "--golden-mode bitwise"
    FORCED_TOLERANCE = "--golden-mode tolerance"
    VARIES = "bitwise=False"
    RECORDED_AS_VARYING = "it was recorded with bitwise=False"
    CUDNN_BENCHMARK = "cudnn.benchmark is on"


class Topic(Enum):
    """What a notice is about."""

    UNREACHED = "unreached"
    SWALLOWED = "swallowed"
    CHILD_PROCESS = "child process"
    LATE_THREAD = "late thread"
    EMPTY = "empty"
    BASE = "base"  # it couldn't be compared with
    OLD_FORMAT = "old format"  # its golden lacks parts that a recording would now store
    RECORD = "record"  # a check ran, but not against all that it might have


class Notice(Struct, frozen=True):
    """What a test's passing would hide."""

    topic: Topic
    text: str
    command: str | None = None  # that the text ends by offering

    @property
    def is_gap(self) -> bool:
        """A check that didn't happen, which `--golden-strict` makes a failure."""
        return self.topic not in (Topic.RECORD, Topic.OLD_FORMAT)


class GoldenRevision(Struct):
    """Enough of a golden to tell whether one of its cases was changed on purpose."""

    reference: str
    accepted: str | None
    bits: dict[str, str]  # the start of each record's

    def was_recorded_since(self, older: "GoldenRevision") -> bool:
        moved = any(older.bits.get(record, bits) != bits for record, bits in self.bits.items())
        return moved or self.reference != older.reference


class BaseVerdict(Enum):
    """What `--golden-against` found."""

    SAME = "same bits"
    MOVED = "the code moved the bits"
    UNREPEATABLE = "the base doesn't repeat"
    RERECORDED = "the golden was recorded again"
    ACCEPTED = "the change was accepted"
    NEW = "the test or assertion is new"
    CANT_RUN = "the test can't run there"
    STALE = "the working tree's build is out of date"
    VARIES = "bitwise=False"


class Against(Struct):
    base: str
    verdict: BaseVerdict
    problem: str | None = None  # why the test can't run there
    is_python: bool = False  # the base has other libraries, and the same code


class Rename(Struct, frozen=True):
    """A golden that seems to belong to a test under another id. Both are as a user would type."""

    old: str
    new: str
    folder: str | None  # where the command wouldn't find it unaided
    is_shift: bool = False  # the old id is in use, so they all have to move at once


class Check(Struct, frozen=True, kw_only=True):
    """One call of `assert_golden`."""

    name: str
    method: Literal["bitwise", "tolerance", "recording", "missing", "repeat"]
    passed: bool
    environment: Environment
    reason: Reason = Reason.NOT_COMPARED
    # Fields in which the nearest recorded environment differs: name, recorded, current.
    drift: list[tuple[str, str, str]] = []
    differences: list[Difference] = []
    digests: dict[str, str] = {}
    recorded_widths: list[int] = []
    reference_is_own: bool = True  # False where this environment's bits aren't the reference's
    traced: bool = False
    known_bits: bool = False  # it passed its tolerance by having another environment's bits
    golden: GoldenRevision | None = None
    against: Against | None = None
    move: Rename | None = None
    inputs: str | None = None  # of its example of `golden_given`, if it failed
    points: list[str] = []  # of a trace that failed, in order, for the report

    @property
    def failures(self) -> list[Difference]:
        return [each for each in self.differences if each.failed]

    @property
    def closest(self) -> Difference | None:
        return max(self.differences, key=lambda each: each.share, default=None)


ChangeKind = Literal[
    "added",
    "removed",
    "moved to another test",
    "accepted",
    "converted",
    "environments only",
    "tolerance only",
    "moved within tolerance",
    "moved beyond tolerance",
    "changed",
    "repaired",
    "unchanged",
]


class Note(NamedTuple):
    text: str
    is_warning: bool = False


class Change(Struct):
    """What became of one golden, in a recording or between two revisions."""

    test: str
    name: str
    action: ChangeKind
    differences: list[Difference] = []
    notes: list[str] = []
    nbytes: int = 0
    traced: bool = False
    has_warning: bool = False
    old_test: str | None = None
    points: list[str] = []  # of a trace, in order

    def add_notes(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self.notes.append(f"warning: {note.text}" if note.is_warning else note.text)
            self.has_warning |= note.is_warning


class Verdict(Enum):
    """What a move means. The worst comes first."""

    CHANGED = "changed"
    LESS_ACCURATE = "less accurate"
    UNDECIDED = "undecided"
    ROUNDING = "rounding"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)


class Cause(Enum):
    """What made a value fail."""

    CODE = "code"
    LIBRARIES = "libraries"  # those of another Python give other bits
    ENVIRONMENT = "environment"
    WIDTH = "width"
    VARIATION = "variation"
    DISAGREEMENT = "disagreement"  # between the two values of `assert_agrees`
    UNKNOWN = "unknown"


class MovedValue(Struct, kw_only=True):
    test: str
    name: str
    width: int | None
    cause: Cause
    verdict: Verdict | None = None  # always in a review; else for the code and a disagreement
    evidence: str
    base: str | None = None
    is_within_tolerance: bool = False
    tolerance: str | None = None  # the arguments with which `assert_agrees` passes
    move: float | None = None  # relative to the size of the value; infinite for another form
    groups: list[int] = []  # of the edits that move it


class Place(Struct, frozen=True, kw_only=True):
    """An edit; or, against another Python, the first line whose result moved."""

    file: str
    lines: tuple[int, int]
    definition: str | None  # None for a whole file
    diff: Sequence[str]
    commit: str | None = None
    files: Sequence[str] = ()  # the compiled sources, which count as one edit
    library: str | None = None  # that the line uses, with both versions


class NamedEdit(Place, frozen=True, kw_only=True):
    """One that moved a value."""

    verdict: Verdict
    tests: list[str]
    evidence: str
    group: int  # the same for edits that were judged together
    move: float = 0.0  # of the value that `evidence` speaks of
    values: dict[Verdict, int] = {}  # how many of each verdict it moves


class Causes(Struct):
    """Why the tests of a run failed."""

    moves: list[MovedValue] = []
    edits: list[NamedEdit] = []
    notes: list[str] = []


class Review(Causes, kw_only=True):
    """What a branch does to the values that the tests compute."""

    base: str
    same: int = 0
    unrepeatable: int = 0
    partly_unrepeatable: int = 0  # the rest of each was compared
    on_one_side: int = 0  # only one of the versions computes them
    unreadable: dict[str, int] = {}  # values, by a type in them
    cant_run: dict[str, list[str]] = {}  # on the base: tests, by the reason
    left_out: dict[str, list[str]] = {}  # tests, by what was left out of them
    quiet_edits: int = 0  # that run, and move nothing
    unexecuted_edits: list[str] = []
    is_complete: bool = True  # it didn't run out of time
    staleness: str | None = None  # of the working tree's build

    def has_failed(self, *, strict: bool) -> bool:
        allowed = (Verdict.ROUNDING,) if strict else (Verdict.ROUNDING, Verdict.UNDECIDED)
        has_compared = self.is_complete and bool(self.same or self.moves)
        if strict and self.staleness:
            return True
        return not has_compared or any(x.verdict not in allowed for x in self.moves)


class Watched(Struct, kw_only=True, gc=False):
    """What a review saw of one test run."""

    # Names of scratch files: for the test itself under "", and for each fixture that tests share.
    listings: dict[str, str]
    generators: dict[str, str]  # their states as it began
    examples: Sequence[Any] = ()  # of a doctest
    functions: Sequence[tuple[str, int]] = ()  # of the project; each only once in a process
    unreadable: Sequence[tuple[str, int]] = ()
    left_out: Sequence[str] = ()


class TestRun(Struct, kw_only=True, gc=False):
    """One test at one width.

    A session keeps thousands, and each container in one gives the garbage collector work. So what
    is empty is the empty tuple.
    """

    test: str  # its key
    nodeid: str
    width: int | None
    selected_widths: Sequence[int | None] = ()
    planned_widths: Sequence[int] = ()
    goldens: tuple[str, str] = ("", "")  # the root and the folder of its golden
    golden: str = ""  # the key of its golden, which the cases of `golden(across=...)` share
    case: str | None = None
    position: int = 0  # among those cases
    worker: str = ""
    passed: bool = False  # from setup to teardown
    skipped: bool = False  # or it is xfail
    is_xfail: bool = False
    failure: str = ""  # the start of its first error
    seconds: float = 0.0
    has_torch: bool = False
    has_gpu: bool = False  # its process had started one by its end
    unresized_pools: str = ""
    environment: Environment | None = None  # at its end, when that is news to a recording
    checks: Sequence[Check] = ()
    captures: Sequence["StagedCapture"] = ()
    notices: Sequence[Notice] = ()
    # By assertion, those that hold only if the base doesn't make its check bitwise.
    tolerance_notices: dict[str, list[Notice]] = {}
    explanations: Sequence[Explanation] = ()
    # For `--golden-explain`: the last `assert_agrees` that failed, and in a child all their values.
    disagreement: int | None = None
    live_captures: Sequence["StagedCapture"] = ()
    watched: Watched | None = None

    @property
    def has_failed(self) -> bool:
        return not (self.passed or self.skipped)

    @property
    def file(self) -> str:
        return self.test.partition("::")[0]


class Ledger:
    """The test runs of a session."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str], TestRun] = {}
        self.failures: dict[str, str] = {}  # by id, those that came after a test had reported
        self.environments: list[Environment] = []
        self.slowest = 0.0  # in seconds
        self.staleness: str | None = None  # why the code that ran isn't what the source says

    def add(self, run: TestRun) -> None:
        """It takes the place of an earlier attempt."""
        self._latest[run.nodeid, run.worker] = run
        self.slowest = max(self.slowest, run.seconds)
        if run.environment and run.environment not in self.environments:
            self.environments.append(run.environment)

    def add_failure(self, nodeid: str, text: str) -> None:
        """One that the test's own run doesn't show, such as the crash of its worker."""
        self.failures[nodeid] = text

    def in_order(self) -> list[TestRun]:
        """As they ran."""
        for run in self._latest.values():
            if run.nodeid in self.failures:
                run.passed = run.skipped = False
                run.failure = run.failure or self.failures[run.nodeid]
        return list(self._latest.values())

    def by_test(self) -> dict[str, list[TestRun]]:
        """In an order that no scheduler changes: by key, then the reference's width first."""
        tests: dict[str, list[TestRun]] = {}
        for run in sorted(self.in_order(), key=lambda run: (run.test, run.nodeid, run.worker)):
            tests.setdefault(run.test, []).append(run)
        for runs in tests.values():
            runs.sort(key=lambda run: run.selected_widths.index(run.width))
        return tests
