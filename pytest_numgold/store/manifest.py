"""This module defines the manifest of one test, and encodes it."""

import json
import sys
import textwrap
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
import xxhash
from msgspec import Meta, Struct
from msgspec.structs import replace

from pytest_numgold.compare.differences import Allowance
from pytest_numgold.compare.equivalences import BuiltIn, name_of
from pytest_numgold.compare.rule import Rule, Rules, make_rule
from pytest_numgold.compare.tolerance import widest
from pytest_numgold.environment.fields import Tf32
from pytest_numgold.errors import GoldenError
from pytest_numgold.results import GoldenRevision
from pytest_numgold.store import jsontext
from pytest_numgold.store.jsontext import FORMAT_VERSION
from pytest_numgold.values.keys import Key, matches_any
from pytest_numgold.values.leaf import Printed

__tracebackhide__ = True

Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
EnvironmentId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
Shape = Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=64)]

# Both are short, to keep a record on one line. A collision of parts costs only a message's detail,
# and one of references has a chance of 1 in 4 billion.
_REFERENCE_LENGTH = 8
_PART_LENGTH = 4


class StoredArray(Struct, kw_only=True, omit_defaults=True):
    """This is one reference array. Without `values`, it lies in a file named by its digest."""

    path: str
    dtype: str
    shape: Shape
    sketch_of: Shape | None = None
    pattern: Digest | None = None  # of what a sketch keeps exactly
    exact: bool = False
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    typical: float | None = None
    has_outliers: bool = False
    printed: Printed | None = None  # of a text's column, which may move by its last digit
    size: int | None = None  # of a file of strings, in bytes
    asked: Rule | None = None  # where a key gave it another rule than its entry's
    up_to: BuiltIn | str | None = None  # of a user's own function, only the name
    case_tolerances: dict[str, Allowance] = {}
    tf32: dict[Tf32, Allowance] = {}  # by what computes in it
    # Next to the digest, so that git won't merge a new array with an old array's tolerance.
    tolerance: Allowance | None = None
    digest: Digest
    values: list[Any] | None = None

    def __post_init__(self) -> None:
        if self.asked:
            make_rule(**self.asked)
        others = (*self.case_tolerances.values(), *self.tf32.values())
        for measured in filter(None, (self.tolerance, *others)):
            limits = [measured.atol, measured.rtol, measured.cap or 0.0, measured.region_atol]
            limits += measured.atols
            if growth := measured.growth:
                limits += [atol for _, atol in zip(growth.stops, growth.atols, strict=True)]
            if not all(0 <= limit <= sys.float_info.max for limit in limits):
                raise ValueError("a tolerance must be finite and not negative")

    def measured_as(self, other: "StoredArray") -> "StoredArray":
        """Return a copy that has the measured tolerances of another array."""
        return replace(
            self,
            tolerance=other.tolerance,
            case_tolerances={**other.case_tolerances},
            tf32={**other.tf32},
        )

    def measured(self, case: str | None, tf32: Tf32 | None) -> Allowance | None:
        """Return the stored tolerance for a case, where so much computes in TF32."""
        usual = self.case_tolerances.get(case or "", self.tolerance)
        wider = tf32 and (self.tf32.get(tf32) or self.tf32.get("convolutions"))
        return wider if wider and not (usual and widest(usual) > widest(wider)) else usual

    @property
    def magnitude(self) -> float:
        return max(abs(self.min or 0.0), abs(self.max or 0.0))

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.sketch_of or self.shape


class Record(Struct, kw_only=True, omit_defaults=True):
    """A record holds the bits that one environment computed."""

    case: str | None = None  # under golden(across=...)
    width: int | str
    device: str
    cuda: str | None = None
    environment: EnvironmentId
    reference: str  # what these bits were checked against
    bits: Digest | None = None  # None where they aren't expected to repeat
    varies: bool = False  # a recording has found that, where the test didn't say so
    outdated: bool = False  # a change was accepted since, which may have moved these bits
    parts: str = ""  # the start of each array's digest, to tell which of them moved

    @property
    def name(self) -> str:
        """Return a name that is unique within its entry."""
        return f"{self.environment} {self.case}" if self.case else self.environment


class Entry(Struct, kw_only=True, omit_defaults=True):
    """An entry is one call of `assert_golden`, or the inputs of one `golden_given` example."""

    format: int = FORMAT_VERSION  # whose rules turned the value into these arrays
    # The reference of an earlier format that a recording found unmoved, and replaced with this.
    converted_from: str | None = None
    project: str | None = None
    rank: int | None = None
    # Changes with each --accept-goldens. A case has its own mark, as in "cpu=1a2b3c4d".
    accepted: str | None = None
    # Under golden(across=...), the dtypes of each case. The first gave the reference.
    cases: dict[str, str] = {}
    some_widths: bool = False  # the test passes without it at others
    has_gpu_draws: bool = False  # its test drew random numbers there
    trace: bool = False
    layout: Any = None  # how to rebuild inputs from the arrays
    asked: Rule = {}  # the caller's tolerance at the recording, for `numgold show` and `diff`
    arrays: Annotated[list[StoredArray], Meta(min_length=1)]
    records: list[Record] = []  # the newest first, so that adding one adds one line

    def __post_init__(self) -> None:
        if self.asked:
            make_rule(**self.asked)
        if len({array.path for array in self.arrays}) < len(self.arrays):
            raise ValueError("two arrays have the same path")

    @property
    def rules(self) -> Rules:
        return Rules(
            self.asked,
            {x.path: x.asked for x in self.arrays if x.asked is not None},
            {x.path: x.up_to for x in self.arrays if isinstance(x.up_to, BuiltIn)},
        )

    def ask(self, rules: Rules) -> None:
        """Note the rules that the test asks for."""
        self.asked = _as_numbers(rules.whole)
        for array in self.arrays:
            rule = rules.up_to.get(array.path)
            own = rules.parts.get(array.path)
            array.asked = None if own is None else _as_numbers(own)
            array.up_to = rule if isinstance(rule, BuiltIn | None) else name_of(rule)

    @property
    def first_case(self) -> str | None:
        return next(iter(self.cases), None)

    @property
    def dtypes(self) -> str:
        return " ".join(sorted({array.dtype for array in self.arrays}))

    def without(self, ignore: Sequence[Key]) -> "Entry":
        """Return it without ignored arrays, with the records that tell the rest's bits."""
        arrays = [x for x in self.arrays if not matches_any(ignore, x.path)] if ignore else []
        if len(arrays) in (0, len(self.arrays)):
            return self
        rest = replace(self, arrays=arrays)
        rest.records = []
        for record in (x for x in self.records if x.reference == self.reference):
            if record.bits == self.reference_bits:
                record = replace(record, bits=rest.reference_bits)
            elif record.bits and len(record.parts) != _PART_LENGTH * len(arrays):
                continue
            rest.records.append(replace(record, reference=rest.reference))
        return rest

    def copy(self) -> "Entry":
        arrays = [array.measured_as(array) for array in self.arrays]
        records = list(map(replace, self.records))
        return replace(self, arrays=arrays, records=records, cases={**self.cases})

    @property
    def reference_bits(self) -> str:
        return bits_of(
            {x.path: (x.dtype, x.shape, x.digest + (x.pattern or "")) for x in self.arrays}
        )

    @property
    def reference(self) -> str:
        """Return the name by which records refer to these arrays."""
        return self.reference_bits[:_REFERENCE_LENGTH]

    def revision(self, case: str | None) -> GoldenRevision:
        records = (record for record in self.records_of(case) if not record.outdated)
        bits = {x.name: x.bits[:_REFERENCE_LENGTH] for x in records if x.bits}
        marks = self._acceptances
        return GoldenRevision(self.reference, marks.get(quote(case or ""), marks.get("")), bits)

    def accept(self, case: str | None, mark: str) -> None:
        """Mark that a change of one case was accepted."""
        marks = sorted((self._acceptances | {quote(case or ""): mark}).items())
        self.accepted = " ".join(f"{name}={x}" if name else x for name, x in marks)

    @property
    def _acceptances(self) -> dict[str, str]:
        """Return the marks by case. One without a case stands for all the others."""
        return dict(word.rpartition("=")[::2] for word in (self.accepted or "").split())

    def records_of(self, case: str | None) -> list[Record]:
        return [record for record in self.records if record.case == case]

    def bits(self, digests: Mapping[str, str]) -> str:
        """Return the bits of a value with this structure and these digests."""
        return bits_of({x.path: (x.dtype, x.whole_shape, digests[x.path]) for x in self.arrays})

    def parts(self, digests: Mapping[str, str]) -> str:
        """Return the start of each array's digest, where a record needs them.

        A case that ignores some arrays always has parts, whose number shows that.
        """
        is_whole = len(digests) == len(self.arrays)
        if is_whole and (len(digests) == 1 or self.bits(digests) == self.reference_bits):
            return ""
        return "".join(digests[path][:_PART_LENGTH] for path in sorted(digests))

    def digest_starts(self, record: Record) -> dict[str, str]:
        """Return as much of each array's digest as the record tells."""
        if record.bits == self.reference_bits:
            return {array.path: array.digest for array in self.arrays}
        parts = textwrap.wrap(record.parts, _PART_LENGTH)
        return dict(zip(sorted(array.path for array in self.arrays), parts, strict=False))

    @property
    def structure(self) -> dict[str, tuple[str, tuple[int, ...], tuple[int, ...]]]:
        return {x.path: (x.dtype, x.shape, x.whole_shape) for x in self.arrays}


def _as_numbers(rule: Rule) -> Rule:
    return {name: float(number) for name, number in rule.items()}


def bits_of(identities: Mapping[str, tuple[str, tuple[int, ...], str]]) -> str:
    """Return one digest for a whole value, from the dtype, shape and digest of each array."""
    items = (
        f'{_identity_start(path, dtype, shape)}{digest}"]]'
        for path, (dtype, shape, digest) in sorted(identities.items())
    )
    return xxhash.xxh3_128_hexdigest(f"[{', '.join(items)}]".encode())


@lru_cache(maxsize=4096)
def _identity_start(path: str, dtype: str, shape: tuple[int, ...]) -> str:
    """Return the JSON of `[path, [dtype, shape, digest]]`, up to the digest."""
    return json.dumps([path, [dtype, shape, ""]]).removesuffix('"]]')


class Manifest(Struct):
    """A manifest holds the entries of one test, by name."""

    test: str
    entries: dict[str, Entry]


def encode(manifest: Manifest) -> bytes:
    """Return the bytes of a manifest's file."""
    ordered = Manifest(manifest.test, dict(sorted(manifest.entries.items())))
    head = {"written_by": jsontext.GENERATOR, "format_version": FORMAT_VERSION}
    content = jsontext.dump(head | msgspec.json.decode(msgspec.json.encode(ordered)))
    if len(content) > jsontext.MAX_BYTES:
        raise GoldenError(
            f"its manifest would pass the limit of {jsontext.MAX_BYTES >> 20} MiB: "
            "stack the many small arrays into one"
        )
    return content
