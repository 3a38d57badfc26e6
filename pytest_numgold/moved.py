"""These records say which values moved, what moved them, and what that means.

They are plain data, which `report/` puts into words. This module imports no NumPy.
"""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct


class Verdict(Enum):
    """This says what a move means. The worst comes first."""

    CHANGED = "changed"
    LESS_ACCURATE = "less accurate"
    UNDECIDED = "undecided"
    ROUNDING = "rounding"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)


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
    INTEGERS = auto()
    SHAPE = auto()  # or a key
    CONTENTS = auto()  # which aren't numbers
    DTYPE = auto()
    NOT_FINITE = auto()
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
    UNFINISHED = auto()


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


class Place(Struct, frozen=True, kw_only=True):
    """This is an edit or, against another Python, the first line whose result moved."""

    file: str
    lines: tuple[int, int]
    definition: str | None  # None for a whole file
    diff: Sequence[str]
    commit: str | None = None
    files: Sequence[str] = ()  # the compiled sources, which count as one edit
    library: str | None = None  # that the line uses, with both versions


class NamedEdit(Place, frozen=True, kw_only=True):
    """This is a place that moved some values, with its verdict."""

    verdict: Verdict
    tests: list[str]
    evidence: str
    group: int  # the same for edits that were judged together
    move: float = 0.0  # of the value that `evidence` speaks of
    values: dict[Verdict, int] = {}  # how many of each verdict it moves


class Review(Struct, kw_only=True):
    """These counts say what a review compared, and what it had to leave out."""

    base: str
    same: int = 0
    verdicts: dict[Verdict, int] = {}  # how many values moved, by their verdict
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

    @property
    def has_compared(self) -> bool:
        return bool(self.same or self.verdicts)

    def has_failed(self, *, strict: bool) -> bool:
        if not (self.is_complete and self.has_compared):
            return True
        if strict:
            return bool(self.staleness or self.verdicts.keys() - {Verdict.ROUNDING})
        return bool(self.verdicts.keys() - {Verdict.ROUNDING, Verdict.UNDECIDED})


class MovedValues(Struct):
    """This is all that the explanation and the review of one session found, the worst first."""

    moves: list[MovedValue] = []
    edits: list[NamedEdit] = []
    notes: list[str] = []
    review: Review | None = None
