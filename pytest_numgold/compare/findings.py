"""Defines what a search for the cause of other bits returns, as plain data."""

from enum import Enum

from msgspec import Struct


class Fault(Enum):
    """Says what is wrong with an operator or a line. The value completes a sentence about it."""

    # These come from rerunning an operator on the same inputs.
    RUN = "varies from run to run"
    WIDTH = "depends on the thread width"
    DEVICE = "differs between the GPU and the CPU by more than rounding"
    OVERFLOW = "overflows in 16 bits"
    UNDERFLOW = "underflows in 16 bits"
    NAN = "makes a NaN in 16 bits"
    DIGITS = "loses the most digits in 16 bits"
    # These mark the first place where two whole runs part.
    RESULT = "is the first operator to give other bits for the same inputs"
    INPUTS = "is the first operator to receive different inputs"
    BATCH = "is the first operator whose result depends on the batch"
    LINE = "is the first line whose result differs"


class Line(Struct, frozen=True):
    """Names one line of a source file."""

    file: str
    number: int


class Site(Struct, frozen=True):
    """Says where an operator was called, or for a backward one, where its forward one was."""

    line: Line | None = None  # the innermost outside torch
    caller: Line | None = None  # the project's own, where `line` is a library's
    module: str | None = None
    backward: bool = False


class Finding(Struct, kw_only=True):
    """A finding is one operator or line at fault, with the evidence against it."""

    fault: Fault
    site: Site
    source: str = ""
    operator: str | None = None
    shapes: list[tuple[int, ...]] = []
    dtype: str | None = None
    condition: str = ""  # such as "at widths 1 and 8"
    count: int = 1  # of the operator's calls from this line
    calls: int | None = None
    other_modules: int = 0
    ulps: float | None = None
    digits: float | None = None
    cure: str | None = None  # one that was tried, and worked


class Explanation(Struct):
    """Holds all that one search has found."""

    findings: list[Finding] = []
    notes: list[str] = []
    operators: int = 0  # how many calls were rerun
