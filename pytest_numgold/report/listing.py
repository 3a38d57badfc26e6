"""A stored golden, as `numgold show` prints it."""

from collections.abc import Iterator, Mapping

from pytest_numgold.compare.records import Allowance
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import EXACT, resolve
from pytest_numgold.environment.record import Environment
from pytest_numgold.report import words
from pytest_numgold.store.manifest import Entry, Manifest, StoredArray


def manifest_lines(
    manifest: Manifest, environments: Mapping[str, Environment], *, all_fields: bool
) -> Iterator[str]:
    yield manifest.test
    for name, entry in manifest.entries.items():
        for array in entry.arrays:
            yield from _array_lines(name, entry, array)
        for record in entry.records:
            fields = environments.get(record.environment, {})
            check = "bitwise" if record.bits else "tolerance only"
            if not fields:
                check = "its environment's file is missing"
            elif record.reference != entry.reference:
                check = "made for another reference"
            elif record.outdated:
                check = "from before an accepted change"
            shown = ("cpu", "gpu", "cuda.version", "numpy.version", "torch.version")
            facts = ", ".join(
                f"{x.removesuffix('.version')} {fields[x]}" for x in shown if x in fields
            )
            yield f"  {name} at width {record.width} on {record.device} ({check}): {facts}"
    for identifier, fields in environments.items() if all_fields else ():
        yield f"  environment {identifier}"
        yield from (f"    {name}: {value}" for name, value in fields.items())


def _array_lines(name: str, entry: Entry, array: StoredArray) -> Iterator[str]:
    form = words.form(array.dtype, array.whole_shape) + (", as a sketch" if array.sketch_of else "")
    yield f"  {name}{array.path}  {form}"
    if array.values is not None:
        yield f"    values: {', '.join(map(ascii, array.values))}"
    elif array.min is not None:
        mean = "" if array.mean is None else f", mean {array.mean:g}"
        apart = ", besides fill values, masks or counts" if array.has_outliers else ""
        yield f"    from {array.min:g} to {array.max:g}{mean}{apart}"
    if entry.layout is None:
        allowance = resolve(array.dtype, array.magnitude, entry.asked, Defaults(), array.tolerance)
        allowance = EXACT if array.exact else allowance
        yield f"    tolerance: {_allowance_text(allowance)}"


def _allowance_text(allowance: Allowance) -> str:
    text = f"{allowance.atol:.3g}"
    if allowance.rtol:
        text += f" + {allowance.rtol:.3g} * |ref|"
    if allowance.cap is not None:
        text += f", at most {allowance.cap:.3g}"
    return f"{text} ({allowance.source})"
