"""What comparisons return. Plain data, fit for a message, a report or another process."""

from collections.abc import Iterable
from enum import Enum
from typing import Literal, NamedTuple

from msgspec import Struct

from pytest_numgold.compare.findings import Explanation
from pytest_numgold.environment.fields import Environment

Region = tuple[tuple[int, ...] | None, ...]


class Allowance(Struct, frozen=True, omit_defaults=True):
    """An element may be off by `min(cap, atol + rtol * |ref|)`, or by `outlier_rtol * |ref|`."""

    source: str
    atol: float
    rtol: float = 0.0
    cap: float | None = None
    outlier_rtol: float = 0.0
    # The indices along each axis of a few noisy elements, which may be off by `region_atol`.
    region: Region | None = None
    region_atol: float = 0.0
    near_zero: bool = False  # the reference is nothing but rounding, so this limits only its size


class Blindness(Enum):
    """Why a tolerance would pass values that have nothing to do with the reference."""

    WIDE = "wide"  # it is of the size of the values
    NEAR_ZERO = "near zero"  # and rightly so, since the reference stands for zero
    OUTLIERS = "outliers"  # it is scaled by a few huge ones


class Element(Struct):
    """One place in two arrays. The values are text, so that they are exact for every dtype."""

    index: tuple[int, ...]
    actual: str
    expected: str
    error: float
    allowed: float
    ulps: float | None


class Picture(Struct):
    """The largest error in each cell of a coarse grid, and how many elements are off by how much.

    `ulps[0]` counts equal elements; `ulps[i]` those off by at most `4 ** (i - 1)` ulps, and the
    last bin all the rest.
    """

    errors: list[list[float]]  # of the finite ones
    ulps: list[int]
    non_finite: list[tuple[int, int]] = []  # cells with a NaN or an infinity on one side only


class Cause(Enum):
    """What a diagnosis found."""

    FLIPPED_BITS = "flipped bits"
    NON_FINITE = "non-finite"
    UNDERFLOW = "underflow"
    FLIPPED_SIGNS = "flipped signs"
    LOST_PRECISION = "lost precision"
    NOISE = "noise"
    FACTOR = "factor"
    OFFSET = "offset"
    ORDER = "order"
    CONFINED = "confined"
    TF32 = "tf32"
    UNRELATED = "unrelated"
    WRAPPED_ANGLE = "wrapped angle"
    RENUMBERED_LABELS = "renumbered labels"
    OFF_BY_ONE = "off by one"
    COARSER_TYPE = "coarser type"
    PHASES = "phases"
    MIXED_EIGENVECTORS = "mixed eigenvectors"
    ROW_OFFSETS = "row offsets"
    NEAR_TIE = "near tie"
    OTHER_SCORES = "other scores"


class Difference(Struct):
    """How one array differs from its reference."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    problem: str | None = None  # why the elements can't be compared
    allowance: Allowance | None = None
    magnitude: float = 0.0
    changed: int = 0
    beyond: int = 0
    largest_error: float = 0.0
    share: float = 0.0  # of the allowance, at the worst element
    worst: Element | None = None
    first: Element | None = None  # where integers fork
    other_bits: bool = False
    sketched: bool = False
    up_to: str | None = None  # the rule by which it was aligned first
    blindness: Blindness | None = None
    cause: Cause | None = None
    diagnosis: str | None = None  # the cause in words
    picture: Picture | None = None

    @property
    def tolerated(self) -> bool:
        return not self.problem and not self.beyond

    @property
    def is_blind(self) -> bool:
        return self.blindness not in (None, Blindness.NEAR_ZERO)

    @property
    def failed(self) -> bool:
        return self.other_bits or not self.tolerated

    @property
    def relative_error(self) -> float:
        if self.magnitude:
            return self.largest_error / self.magnitude
        return float("inf") if self.largest_error else 0.0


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
    RECORD = "record"  # a check ran, but not against all that it might have


class Notice(Struct, frozen=True):
    """What a test's passing would hide."""

    topic: Topic
    text: str
    command: str | None = None  # that the text ends by offering

    @property
    def is_gap(self) -> bool:
        """A check that didn't happen, which `--golden-strict` makes a failure."""
        return self.topic is not Topic.RECORD


class GoldenRevision(Struct):
    """Enough of a golden to tell whether it was changed on purpose."""

    reference: str
    accepted: str | None
    bits: dict[str, str]  # the start of each record's

    def was_recorded_since(self, older: "GoldenRevision") -> bool:
        moved = any(older.bits.get(record, bits) != bits for record, bits in self.bits.items())
        return moved or self.reference != older.reference


class Verdict(Enum):
    """What `--golden-against` found."""

    SAME = "same bits"
    MOVED = "the code moved the bits"
    UNREPEATABLE = "the base doesn't repeat"
    RERECORDED = "the golden was recorded again"
    ACCEPTED = "the change was accepted"
    NEW = "the test or assertion is new"
    CANT_RUN = "the test can't run there"
    VARIES = "bitwise=False"


class Against(Struct):
    base: str
    verdict: Verdict
    problem: str | None = None  # why the test can't run there


class Move(Struct, frozen=True):
    """A golden that seems to belong to a test under another id. Both are as a user would type."""

    old: str
    new: str
    folder: str | None  # where the command wouldn't find it unaided
    is_shift: bool = False  # the old id is in use, so they all have to move at once
    has_same_value: bool = True


class Check(Struct):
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
    move: Move | None = None
    points: list[str] = []  # of a trace that failed, in order, for the report

    @property
    def failures(self) -> list[Difference]:
        return [each for each in self.differences if each.failed]

    @property
    def closest(self) -> Difference | None:
        return max(self.differences, key=lambda each: each.share, default=None)


Action = Literal[
    "added",
    "removed",
    "moved to another test",
    "accepted",
    "environments only",
    "tolerance only",
    "moved within tolerance",
    "moved beyond tolerance",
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
    action: Action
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


class TestResult(Struct):
    """One test at one width."""

    test: str
    width: int | None
    passed: bool
    checks: list[Check]
    notices: list[Notice] = []
    explanations: list[Explanation] = []
