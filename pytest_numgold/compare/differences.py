"""Defines what comparisons return. It is plain data, fit for a report or another process."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

from msgspec import Struct

# A region lists the indices that it takes along each axis, or None for all of them.
Region = tuple[tuple[int, ...] | None, ...]

NEW, GONE, RENAMED = UNPAIRED = "is new", "is gone", "has another name"
TF32_SOURCE = "calibration for TF32"


class Growth(Struct, frozen=True):
    """Holds tighter limits for the start of an axis along which the noise grows."""

    axis: int
    stops: tuple[int, ...]  # each limit holds before its index
    atols: tuple[float, ...]


class Allowance(Struct, frozen=True, omit_defaults=True):
    """An allowance holds the error limits for one array.

    An element may be off by `min(cap, atol + rtol * |ref|)`, or by `outlier_rtol * |ref|`.
    """

    source: str
    atol: float
    rtol: float = 0.0
    cap: float | None = None
    outlier_rtol: float = 0.0
    # The indices along each axis of a few noisy elements, which may be off by `region_atol`.
    region: Region | None = None
    region_atol: float = 0.0
    near_zero: bool = False  # the reference is nothing but rounding, so this limits only its size
    growth: Growth | None = None
    atols: tuple[float, ...] = ()  # tighter limits for each of a few elements
    # In 16 bits, no more than this share may be clearly smaller, or larger, however small they are.
    most_shifted: float = 0.0


class Blindness(Enum):
    """Says why a tolerance would pass values that have nothing to do with the reference."""

    WIDE = "wide"  # it is of the size of the values
    NEAR_ZERO = "near zero"  # and rightly so, since the reference stands for zero
    OUTLIERS = "outliers"  # it is scaled by a few huge ones


class Element(Struct):
    """Describes one place in two arrays. The values are text, to be exact for every dtype."""

    index: tuple[int, ...]
    actual: str
    expected: str
    error: float
    allowed: float
    ulps: float | None


class Picture(Struct):
    """Holds the largest error in each cell of a coarse grid, and a histogram of the errors.

    `ulps[0]` counts equal elements; `ulps[i]` those off by at most `4 ** (i - 1)` ulps, and the
    last bin all the rest.
    """

    errors: list[list[float]]  # of the finite ones
    ulps: list[int]
    non_finite: list[tuple[int, int]] = []  # cells with a NaN or an infinity on one side only
    beyond: list[tuple[int, int]] = []  # cells with an element beyond its own allowance
    limit: float | None = None  # where all elements have the same
    axes: list[tuple[str, int]] = []  # the name and the length of each that is drawn
    at: str = ""  # the slice of the other axes
    over: str = ""  # the axes of colours, along which each cell has the largest error


class Pattern(Enum):
    """Names what a diagnosis found."""

    FLIPPED_BITS = "flipped bits"
    NON_FINITE = "non-finite"
    UNDERFLOW = "underflow"
    FLIPPED_SIGNS = "flipped signs"
    LOST_PRECISION = "lost precision"
    FACTOR = "factor"
    OFFSET = "offset"
    ORDER = "order"
    CONFINED = "confined"
    WRAPPED_ANGLE = "wrapped angle"
    RENUMBERED_LABELS = "renumbered labels"
    LAST_DIGIT = "last digit"
    COARSER_TYPE = "coarser type"
    PHASES = "phases"
    MIXED_EIGENVECTORS = "mixed eigenvectors"
    ROW_OFFSETS = "row offsets"
    ONE_LEVEL = "one level"


class TextLine(Struct):
    """Holds one line of a text as both values have it, or None for one that has ended."""

    number: int
    actual: str | None
    expected: str | None


class Difference(Struct):
    """Says how one array differs from its reference."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    problem: str | None = None  # why the elements can't be compared
    allowance: Allowance | None = None
    magnitude: float = 0.0
    changed: int = 0
    beyond: int = 0
    shifted: int = 0  # how many more are larger than smaller, if that is why it fails
    largest_error: float = 0.0
    share: float = 0.0  # of the allowance, at the worst element
    worst: Element | None = None
    first: Element | None = None  # where integers fork
    onset: Element | None = None  # the first float beyond its allowance
    computed_in: str | None = None  # a coarser dtype that both arrays fit, which the ulps are of
    paired_with: str | None = None  # the other trace's name for this point
    other_bits: bool = False
    is_jump: bool = False  # a trace has failed, and this is the point where its error jumps
    sketched: bool = False
    up_to: str | None = None  # the rule by which it was aligned first
    blindness: Blindness | None = None
    cause: Pattern | None = None
    diagnosis: str | None = None  # the cause in words
    cure: Any = None  # a rule or a tolerance that has yet to be tried
    picture: Picture | None = None
    line: TextLine | None = None  # of the worst element

    @property
    def tolerated(self) -> bool:
        """Tell whether every element is within its allowance, whatever the bits are."""
        return not (self.problem or self.beyond or self.shifted)

    @property
    def severity(self) -> tuple[bool, float]:
        """Return a key under which the worst difference is the greatest."""
        return not self.tolerated, float("inf") if self.problem else self.share

    @property
    def is_blind(self) -> bool:
        """Tell whether the allowance is too wide to say anything about this array."""
        return self.blindness not in (None, Blindness.NEAR_ZERO)

    @property
    def failed(self) -> bool:
        return self.other_bits or self.is_jump or not self.tolerated

    @property
    def relative_error(self) -> float:
        """Return the largest error as a share of the array's magnitude."""
        if self.magnitude:
            return self.largest_error / self.magnitude
        return float("inf") if self.largest_error else 0.0


def worst_first(differences: Sequence[Difference]) -> list[Difference]:
    """Sort differences by severity. A fork in generated tokens leads, as it explains the rest."""

    def rank(found: Difference) -> tuple[bool, bool, float]:
        return bool(found.first and found.first.index and found.beyond), *found.severity

    return sorted(differences, key=rank, reverse=True)
