"""These records hold what a run finds out about its tests.

They are plain data, which crosses processes. This module imports no NumPy.
"""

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
    """This says why a check was bitwise, or by tolerance."""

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
    MEASURED_VARIATION = "its last bits vary from run to run"
    CUDNN_BENCHMARK = "cudnn.benchmark is on"


class Topic(Enum):
    """This says what a notice is about."""

    UNREACHED = "unreached"
    SWALLOWED = "swallowed"
    CHILD_PROCESS = "child process"
    LATE_THREAD = "late thread"
    EMPTY = "empty"
    BASE = "base"  # it couldn't be compared with
    OLD_FORMAT = "old format"  # its golden lacks parts that a recording would now store
    RECORD = "record"  # a check ran, but not against all that it might have


class Notice(Struct, frozen=True):
    """A notice says something that a test's passing would hide."""

    topic: Topic
    text: str
    command: str | None = None  # that the text ends by offering

    @property
    def is_gap(self) -> bool:
        """Tell a check that didn't happen, which fails its test unless `golden_strict` is false."""
        return self.topic not in (Topic.RECORD, Topic.OLD_FORMAT)


class GoldenRevision(Struct):
    """This is enough of a golden to tell whether one of its cases was changed on purpose."""

    reference: str
    accepted: str | None
    bits: dict[str, str]  # the start of each record's


class BaseVerdict(Enum):
    """This says what `--golden-against` found."""

    SAME = "same bits"
    WITHIN_VARIATION = "within its variation"
    MOVED = "the code moved the bits"
    UNREPEATABLE = "the base doesn't repeat"
    RERECORDED = "the golden was recorded again"
    ACCEPTED = "the change was accepted"
    NEW = "the test or assertion is new"
    CANT_RUN = "the test can't run there"
    STALE = "the working tree's build is out of date"
    VARIES = "bitwise=False"


class Against(Struct):
    """This is the comparison of one check with a base."""

    base: str
    verdict: BaseVerdict
    problem: str | None = None  # why the test can't run there
    is_python: bool = False  # the base has other libraries, and the same code
    is_accepted: bool = False  # since the base, so that its bits may move by rounding
    evidence: str | None = None  # the verdict on an accepted move, and what it rests on


class Rename(Struct, frozen=True):
    """A golden seems to belong to a test under another id. Both ids are as a user types them."""

    old: str
    new: str
    folder: str | None  # where the command wouldn't find it unaided
    is_shift: bool = False  # the old id is in use, so they all have to move at once


GpuDraws = Literal["here", "perhaps here", "in the recording"]


class Check(Struct, frozen=True, kw_only=True):
    """This is the result of one call of `assert_golden`."""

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
    allows_tf32: bool = False  # its tolerance was the one for TF32
    # It failed on another device than the golden's, after random numbers were drawn on a GPU.
    gpu_draws: GpuDraws | None = None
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


class Accuracy(Struct):
    """This holds one array of `assert_accurate` against its reference."""

    label: str
    dtype: str
    shape: tuple[int, ...]
    ratio: float  # of its root mean square error to the reference's
    problem: str | None = None  # why it fails
    difference: Difference | None = None  # from the exact result, if it fails

    @property
    def severity(self) -> tuple[bool, float]:
        return self.problem is not None, self.ratio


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
    "weakened",
    "repaired",
    "unchanged",
]


class Note(NamedTuple):
    """This is a remark on one golden of a recording."""

    text: str
    is_warning: bool = False


class Change(Struct):
    """This says what became of one golden, in a recording or between two revisions."""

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
    weakenings: list[str] = []  # each way in which it now checks less

    def classify(self, action: ChangeKind) -> None:
        """Set the action. A weaker check outranks everything but another value."""
        is_other_value = action in ("moved beyond tolerance", "changed")
        self.action = "weakened" if self.weakenings and not is_other_value else action

    def add_notes(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self.notes.append(f"warning: {note.text}" if note.is_warning else note.text)
            self.has_warning |= note.is_warning


class TestError(Struct):
    """This is what one phase of a test has failed with."""

    message: str
    phase: str = "call"
    place: str | None = None  # the file and line of the project's last frame
    is_mismatch: bool = False  # one of this package's assertions raised it


class Watched(Struct, kw_only=True, gc=False):
    """This is what a review saw of one test run."""

    # Names of scratch files: for the test itself under "", and for each fixture that tests share.
    listings: dict[str, str]
    generators: dict[str, str]  # their states as it began
    examples: Sequence[Any] = ()  # of a doctest
    # The file and first line of each that it called. The session keeps those of edited files alone.
    functions: Sequence[tuple[str, int]] = ()
    modules: Sequence[tuple[str, str]] = ()  # the edited ones that it read, by name and file
    has_compiled: bool = False  # with torch.compile, which runs functions without calling them
    unreadable: Sequence[tuple[str, int]] = ()
    left_out: Sequence[str] = ()


class TestRun(Struct, kw_only=True, gc=False):
    """This is the run of one test at one width.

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
    errors: Sequence[TestError] = ()  # for a report
    seconds: float = 0.0
    has_torch: bool = False
    has_jax: bool = False  # its process had computed with it by its end
    has_gpu: bool = False  # it or its fixtures used one
    has_started_gpu: bool = False  # its process, by its end
    unresized_pools: str = ""
    environment: Environment | None = None  # at its end, when that is news to a recording
    checks: Sequence[Check] = ()
    accuracies: Sequence[Accuracy] = ()  # the worst array of each `assert_accurate`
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
    def has_run(self) -> bool:
        """Tell whether it wasn't skipped. An expected failure has run too."""
        return self.is_xfail or not self.skipped

    @property
    def file(self) -> str:
        return self.test.partition("::")[0]


class Ledger:
    """The ledger holds the test runs of a session."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str], TestRun] = {}
        self.failures: dict[str, str] = {}  # by id, those that came after a test had reported
        self.environments: list[Environment] = []
        self.slowest = 0.0  # in seconds
        self.staleness: str | None = None  # why the code that ran isn't what the source says

    def add(self, run: TestRun) -> None:
        """Add a run, which takes the place of an earlier attempt."""
        self._latest[run.nodeid, run.worker] = run
        self.slowest = max(self.slowest, run.seconds)
        if run.environment and run.environment not in self.environments:
            self.environments.append(run.environment)

    def add_failure(self, nodeid: str, text: str) -> None:
        """Add a failure that the test's own run doesn't show, such as the crash of its worker."""
        self.failures[nodeid] = text

    def in_order(self) -> list[TestRun]:
        """Return the runs in the order in which they ran."""
        for run in self._latest.values():
            if run.nodeid in self.failures:
                run.passed = run.skipped = False
                run.errors = run.errors or [TestError(self.failures[run.nodeid])]
        return list(self._latest.values())

    def by_test(self) -> dict[str, list[TestRun]]:
        """Return the runs by test, sorted by key and with the reference's width first."""
        tests: dict[str, list[TestRun]] = {}
        for run in sorted(self.in_order(), key=lambda run: (run.test, run.nodeid, run.worker)):
            tests.setdefault(run.test, []).append(run)
        for runs in tests.values():
            runs.sort(key=lambda run: run.selected_widths.index(run.width))
        return tests
