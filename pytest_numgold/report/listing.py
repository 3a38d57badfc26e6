"""Describes a stored golden, as `numgold show` prints it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from pytest_numgold.compare.differences import Allowance
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import EXACT, resolve
from pytest_numgold.environment.fields import Environment
from pytest_numgold.environment.matching import labels
from pytest_numgold.errors import DamagedGoldenError
from pytest_numgold.report import words
from pytest_numgold.store.folder import Folder
from pytest_numgold.store.manifest import Entry, Manifest, Record, StoredArray


def record_labels(records: Sequence[Record], folder: Folder) -> dict[str, str]:
    """Map each record's name to its case, width and device, and what tells it from others."""
    fields = {x.environment: _fields(folder, x.environment) for x in records}
    known = {identifier: each for identifier, each in fields.items() if each}
    places = dict(zip(known, labels(list(known.values())), strict=True))
    by_name = {}
    for record in records:
        label = places.get(record.environment, f"width {record.width} on {record.device}")
        if record.case not in (None, record.device):
            label += f" for {record.case}"
        by_name[record.name] = label
    return by_name


def _fields(folder: Folder, identifier: str) -> Environment | None:
    with suppress(DamagedGoldenError):
        return folder.environment(identifier)
    return None


def manifest_lines(
    manifest: Manifest, folder: Folder, defaults: Defaults, *, all_fields: bool
) -> Iterator[str]:
    """Describe each array and record of one test, and each environment if `all_fields`."""
    records = (x for entry in manifest.entries.values() for x in entry.records)
    environments = {x.environment: folder.environment(x.environment) or {} for x in records}
    yield manifest.test
    for name, entry in manifest.entries.items():
        for array in entry.arrays:
            yield from _array_lines(name, entry, array, defaults)
        places = record_labels(entry.records, folder)
        for record in entry.records:
            fields = environments.get(record.environment, {})
            check = "bitwise" if record.bits else "tolerance only"
            if record.varies:
                check += ", since its last bits vary"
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
            yield f"  {name} at {places[record.name]} ({check}): {facts}"
    if not all_fields:
        return
    for identifier, fields in environments.items():
        yield f"  environment {identifier}"
        yield from (f"    {name}: {value}" for name, value in fields.items())


def _array_lines(name: str, entry: Entry, array: StoredArray, defaults: Defaults) -> Iterator[str]:
    form = words.form(array.dtype, array.whole_shape) + (", as a sketch" if array.sketch_of else "")
    yield f"  {name}{array.path}  {form}"
    if array.values is not None:
        yield f"    values: {', '.join(map(ascii, array.values))}"
    elif array.min is not None:
        mean = "" if array.mean is None else f", mean {array.mean:g}"
        apart = ", besides fill values, masks or counts" if array.has_outliers else ""
        yield f"    from {array.min:g} to {array.max:g}{mean}{apart}"
    if entry.layout is None:
        rule = entry.asked if array.asked is None else array.asked
        allowance = resolve(array.dtype, array.magnitude, rule, defaults, array.tolerance)
        if array.exact:
            allowance = EXACT
        yield f"    tolerance: {_allowance_text(allowance)}"
        for case, measured in array.case_tolerances.items():
            yield f"    tolerance for {case}: {_allowance_text(measured)}"
        for extent, measured in sorted(array.tf32.items()):
            yield f"    tolerance with {extent} in TF32: {_allowance_text(measured)}"
        if array.up_to:
            yield f"    compared under {array.up_to}"


def _allowance_text(allowance: Allowance) -> str:
    text = f"{allowance.atol:.3g}"
    if allowance.rtol:
        text += f" + {allowance.rtol:.3g} * |ref|"
    if allowance.cap is not None:
        text += f", at most {allowance.cap:.3g}"
    if allowance.region:
        text += f", and {allowance.region_atol:.3g} in {words.region(allowance.region)}"
    if allowance.atols:
        text += f", or less for each element: {', '.join(f'{x:.3g}' for x in allowance.atols)}"
    if growth := allowance.growth:
        text += f", growing to that from {growth.atols[0]:.3g} along axis {growth.axis}"
    return f"{text} ({allowance.source})"
