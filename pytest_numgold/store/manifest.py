"""The manifest of one test: its schema, and its bytes."""

import sys
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pytest_numgold.compare.records import Allowance
from pytest_numgold.compare.rule import Rule, make_rule
from pytest_numgold.errors import DamagedGoldenError, GoldenError
from pytest_numgold.store import jsontext
from pytest_numgold.store.jsontext import FORMAT_VERSION

Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
EnvironmentId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
Shape = Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=64)]


class StoredArray(Struct, kw_only=True, omit_defaults=True):
    """One reference array. Without `values`, it lies in a file named by its digest."""

    path: str
    dtype: str
    shape: Shape
    sketch_of: Shape | None = None
    exact: bool = False
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    tolerance: Allowance | None = None
    digest: Digest
    values: list[Any] | None = None

    def __post_init__(self) -> None:
        if measured := self.tolerance:
            limits = (measured.atol, measured.rtol, measured.cap or 0.0)
            if not all(0 <= limit <= sys.float_info.max for limit in limits):
                raise ValueError("a tolerance must be finite and not negative")

    @property
    def magnitude(self) -> float:
        return max(abs(self.min or 0.0), abs(self.max or 0.0))

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.sketch_of or self.shape


class Record(Struct):
    """The bits that one environment computed. No digests, where they aren't expected to repeat."""

    width: int | str
    device: str
    cuda: str | None
    environment: EnvironmentId
    digests: dict[str, Digest]

    @property
    def usual_width(self) -> int | None:
        """Without the pools that stayed put."""
        number = str(self.width).partition(" ")[0]
        return int(number) if number.isdecimal() else None


class Entry(Struct, kw_only=True, omit_defaults=True):
    """One call of `assert_golden`, or the inputs of one example of `golden_given`."""

    trace: bool = False
    layout: Any = None  # how to rebuild inputs from the arrays
    asked: Rule = {}  # the caller's tolerance at the recording, for `numgold show` and `diff`
    arrays: Annotated[list[StoredArray], Meta(min_length=1)]
    records: list[Record] = []

    def __post_init__(self) -> None:
        if self.asked:
            make_rule(**self.asked)
        if len({array.path for array in self.arrays}) < len(self.arrays):
            raise ValueError("two arrays have the same path")

    @property
    def reference_digests(self) -> dict[str, str]:
        return {array.path: array.digest for array in self.arrays}

    @property
    def structure(self) -> dict[str, tuple[str, tuple[int, ...], tuple[int, ...]]]:
        return {x.path: (x.dtype, x.shape, x.whole_shape) for x in self.arrays}


class Manifest(Struct):
    test: str
    entries: dict[str, Entry]


def encode(manifest: Manifest) -> bytes:
    ordered = Manifest(manifest.test, dict(sorted(manifest.entries.items())))
    head = {"written_by": jsontext.GENERATOR, "format_version": FORMAT_VERSION}
    content = jsontext.dump(head | msgspec.json.decode(msgspec.json.encode(ordered)))
    if len(content) > jsontext.MAX_BYTES:
        raise GoldenError(
            f"its manifest would pass the limit of {jsontext.MAX_BYTES >> 20} MiB: "
            "stack the many small arrays into one"
        )
    return content


def decode(data: Any, shown: object) -> Manifest:
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        raise GoldenError(
            f"{shown} has format version {version}, newer than the version {FORMAT_VERSION} "
            "that this release reads. It is left as it is: upgrade pytest-numgold."
        )
    if version != FORMAT_VERSION or data.get("written_by") != jsontext.GENERATOR:
        raise DamagedGoldenError(shown, "is not a manifest of pytest-numgold")
    try:
        return msgspec.convert(data, Manifest, strict=False)  # some tools write 3 as 3.0
    except msgspec.ValidationError as error:
        raise DamagedGoldenError(shown, f"doesn't fit the format ({error})") from None
