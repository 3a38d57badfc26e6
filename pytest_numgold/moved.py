"""These records say which values moved, what moved them, and what that means.

They are plain data, which `report/` puts into words. This module imports no NumPy.
"""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import groupby

from msgspec import Struct

from pytest_numgold.compare.differences import Difference

TRAILER = "Changes-results"  # of a commit, which tells a review that a change is meant


class Verdict(Enum):
    """This says what a move means. The worst comes first."""

    CHANGED = "changed"
    LESS_ACCURATE = "less accurate"
    UNDECIDED = "undecided"
    ROUNDING = "rounding"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)


class State(Enum):
    """This says what became of an edit that has no verdict."""

    INTERNAL = "internal"  # its own results moved, but nothing that a test sees
    UNOBSERVED = "unobserved"  # its effect can't be observed in full
    NOT_RUN = "not run"
    SAME = "same"  # its changed lines ran, and its own results have the same bits


class Variety(Enum):
    """This says how an input was made from one that a test gave."""

    INTEGERS = "integers"
    LAYOUT = "layout"
    NAN = "nan"
    SHUFFLED = "shuffled"
    DRAWN = "drawn"  # other numbers, most of them within the range that the tests use
    CONSTANT = "constant"  # of the function's source
    FAR = "far"  # zero, one, negated, or many times smaller or larger


class Obstacle(Enum):
    """This says why a function wasn't tried on other inputs."""

    NO_COPY = "no copy"  # of an argument
    TOO_LARGE = "too large"
    NO_SAMPLE = "no sample"
    NO_NUMBERS = "no numbers"
    NO_REPEAT = "no repeat"
    NO_RESULT = "no result"  # on any variation
    OUTSIDE = "outside"  # it reaches beyond its process
    TOO_SLOW = "too slow"
    DIFFERS = "differs"  # on the tests' own calls


class Unreached(Enum):
    """This is a place where a test may compute, and where a probe may not reach."""

    IMPORTS = auto()  # what the project's modules compute as they load
    PROGRAMS = auto()  # those that the test starts, except for Python
    XLA = auto()
    GPU = auto()
    NARROW_TYPES = auto()  # 16 bits and fewer, outside torch


class Ground(Enum):
    """This is what a verdict rests on, or what stopped it."""

    NOISE = auto()  # the move, held against the noise under the probes
    FLOAT64 = auto()  # the runs in float64
    LAST_BITS = auto()  # the move is below any noise, so no probe had to run
    SAME_NUMBERS = auto()  # as with 1 for 1.0, or the sign of a zero
    KERNEL = auto()  # the noise around a kernel that float64 doesn't reach
    INTEGERS = auto()
    SHAPE = auto()  # or a key
    CONTENTS = auto()  # which aren't numbers
    DTYPE = auto()
    NOT_FINITE = auto()
    OUTCOME = auto()  # of the test
    # The rest leave it undecided.
    TOO_NEAR = auto()  # the move is beyond the noise, but not clearly
    SATURATED = auto()  # the noise could hide a bug of ordinary size
    FLIPPED = auto()  # a probe flipped a branch, with a move like this one
    UNSTEADY_FORM = auto()  # a probe changes its shape too
    FEW_ELEMENTS = auto()
    UNREACHED = auto()
    NO_PROBE = auto()
    OTHER_INPUTS = auto()  # the runs in float64 got other rounded numbers
    NAMES = auto()  # only its keys or labels differ
    STOPPED_REPEATING = auto()
    UNCOMPARED = auto()  # only tests that can't run on the base reach the edit
    UNFINISHED = auto()


class Example(Struct, frozen=True):
    """This is the element that moved most, or the form of an array that has another one."""

    path: str
    index: Sequence[int] | None  # None for a form
    old: float | str
    new: float | str


class Judgement(Struct, frozen=True):
    """This is a verdict with its figures, which are relative to the size of the array."""

    verdict: Verdict
    ground: Ground
    path: str = ""  # of the array that decided it
    move: float = 0.0  # infinite for another form
    before: float = 0.0  # the noise of the old version, or its error against float64
    after: float = 0.0
    apart: float | None = None  # the move in float64
    unreached: Sequence[Unreached] = ()
    dtypes: Sequence[str] = ()
    example: Example | None = None
    digests: Sequence[str] = ()  # of the old and the new array, where a review has kept them

    @property
    def urgency(self) -> tuple[int, float]:
        """Return a key by which the worst sorts first."""
        return self.verdict.rank, -self.move


class Cause(Enum):
    """This says what moved a value."""

    CODE = "code"
    LIBRARIES = "libraries"  # those of another Python give other bits
    ENVIRONMENT = "environment"
    WIDTH = "width"
    VARIATION = "variation"
    DISAGREEMENT = "disagreement"  # between the two values of `assert_agrees`
    UNKNOWN = "unknown"


class MovedValue(Struct, kw_only=True):
    """This is a value that moved in a review, or that failed and was explained."""

    test: str
    name: str
    width: int | None
    cause: Cause
    verdict: Verdict | None = None  # always in a review; else for the code and a disagreement
    evidence: str
    base: str | None = None
    is_reviewed: bool = False
    is_within_tolerance: bool = False
    tolerance: str | None = None  # the arguments with which `assert_agrees` passes
    move: float | None = None  # relative to the size of the value; infinite for another form
    groups: list[int] = []  # of the edits that move it
    is_explained: bool = False  # those give all of its move
    is_accepted: bool = False
    # These are the fields of its `Example`.
    path: str = ""
    index: Sequence[int] | None = None
    old: float | str | None = None
    new: float | str | None = None


class Place(Struct, frozen=True, kw_only=True):
    """This is an edit or, against another Python, the first line whose result moved."""

    file: str
    lines: tuple[int, int]
    definition: str | None  # None for a whole file
    diff: Sequence[str]
    commit: str | None = None
    files: Sequence[str] = ()  # the compiled sources, which count as one edit
    library: str | None = None  # that the line uses, with both versions
    is_addition: bool = False  # a new definition, or an import


class NamedEdit(Place, frozen=True, kw_only=True):
    """This is a place that moved some values, with its verdict."""

    verdict: Verdict
    tests: list[str]
    evidence: str
    group: int  # the same for edits that were judged together
    move: float = 0.0  # the largest of those with its verdict
    values: dict[Verdict, int] = {}  # how many of each verdict it moves
    is_accepted: bool = False
    # The first edit of a group has its worst moves, as they are without any other group.
    examples: list[MovedValue] = []
    difference: Difference | None = None  # of the first of them, for a page


class OtherEdit(Struct, kw_only=True):
    """This is an edit that has no verdict, since no value that was compared moved with it."""

    file: str
    lines: tuple[int, int]
    definition: str | None
    state: State
    is_addition: bool = False
    is_removal: bool = False
    lines_not_run: list[int] = []  # the changed ones, where some others ran
    other_calls: int = 0  # that were compared on inputs which no test has
    is_reached: bool = False  # one of those ran a changed line that no test executes


class OtherInput(Struct, kw_only=True):
    """This is the simplest call that no test makes, and on which an edited function differs."""

    file: str
    lines: tuple[int, int]
    definition: str
    is_near: bool  # to the tests' inputs, so that it fails the review
    verdict: Verdict
    varied: dict[str, Variety]  # by the path of each argument that isn't as a test gave it
    call: str
    test: str  # in Python, which passes on the old version
    # These are the fields of its `Example`.
    path: str
    index: Sequence[int] | None
    old: float | str
    new: float | str
    has_raised: bool = False  # and `new` says what, or how the call was stopped
    is_accepted: bool = False


class Untried(Struct, frozen=True):
    """This is an edited function that the tests call, but that got no other inputs."""

    file: str
    definition: str
    obstacle: Obstacle
    argument: str = ""  # that couldn't be copied


class Review(Struct, kw_only=True):
    """These counts say what a review compared, and what it had to leave out."""

    base: str
    same: int = 0
    within_variation: int = 0  # their last bits vary, and the versions differ by no more
    verdicts: dict[Verdict, int] = {}  # how many values moved, by their verdict
    unrepeatable: int = 0
    partly_unrepeatable: int = 0  # the rest of each was compared
    on_one_side: int = 0  # only one of the versions computes them
    unreadable: dict[str, int] = {}  # values, by a type in them
    cant_run: dict[str, list[str]] = {}  # on the base: tests, by the reason
    left_out: dict[str, list[str]] = {}  # tests, by what was left out of them
    other_edits: list[OtherEdit] = []
    other_inputs: list[OtherInput] = []
    other_calls: int = 0  # that were compared on inputs which no test has
    stopped_calls: dict[str, int] = {}  # of those that hung, crashed or filled memory, by function
    untried: list[Untried] = []
    unaccepted: list[Verdict] = []  # those that some value or edit has, and no trailer accepts
    trailers: list[str] = []  # the names that would accept the rest
    unused_trailers: list[str] = []
    is_complete: bool = True  # it didn't run out of time, and wasn't interrupted
    was_interrupted: bool = False
    staleness: str | None = None  # of the working tree's build

    @property
    def has_compared(self) -> bool:
        return bool(self.same or self.within_variation or self.verdicts)

    def has_failed(self, *, strict: bool) -> bool:
        if not (self.is_complete and self.has_compared):
            return True
        if strict:
            return bool(self.staleness or self.unaccepted)
        return any(verdict is not Verdict.UNDECIDED for verdict in self.unaccepted)


class MovedValues(Struct):
    """This is all that the explanation and the review of one session found, the worst first."""

    moves: list[MovedValue] = []
    edits: list[NamedEdit] = []
    notes: list[str] = []
    review: Review | None = None

    @property
    def groups(self) -> list[list[NamedEdit]]:
        """Return the edits that were judged together, in the order of their groups' numbers."""
        return [list(edits) for _, edits in groupby(self.edits, key=lambda edit: edit.group)]
