"""Finds the ways in which a new version of a golden checks less than the old one."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from pytest_numgold.compare.differences import Allowance
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import allowed_at, resolve
from pytest_numgold.environment.fields import Tf32
from pytest_numgold.report import words
from pytest_numgold.store.manifest import Entry, StoredArray

# Two measurements of one noise often differ by less than this factor.
_MEASUREMENT_SLACK = 2


class Version(NamedTuple):
    """A version is an entry with the project's settings of its time."""

    entry: Entry
    defaults: Defaults

    def allowance(self, array: StoredArray, case: str | None, tf32: Tf32 | None) -> Allowance:
        rule = array.asked if array.asked is not None else self.entry.asked
        return resolve(
            array.dtype, array.magnitude, rule, self.defaults, array.measured(case, tf32)
        )


class ToleranceChange(NamedTuple):
    """Says how the tolerance of one array has changed."""

    path: str
    old_source: str
    new_source: str
    old_error: float
    new_error: float
    is_looser: bool


def weakenings(name: str, old: Version, new: Version) -> Iterator[str]:
    """Yield a sentence for each check that the new version has dropped or loosened."""
    if old == new:
        return
    was, now = old.entry, new.entry
    before = {array.path: array for array in was.arrays}
    after = {array.path: array for array in now.arrays}
    # Another format has other paths for the same parts.
    if was.format == now.format and (gone := [name + x for x in before if x not in after]):
        yield f"it no longer checks {words.listed(gone)}"
    if cases := [case for case in was.cases if case not in now.cases]:
        yield f"it no longer has a record of the case {words.listed(cases)}"
    if _has_lost_bits(was, now):
        varies = any(record.varies for record in now.records)
        yield f"it is no longer checked bitwise{', since its last bits vary' if varies else ''}"
    if now.some_widths and not was.some_widths:
        yield "its test now reaches it only at some widths"
    kept = [(before[path], array) for path, array in after.items() if path in before]
    if sketched := [name + y.path for x, y in kept if y.sketch_of and not x.sketch_of]:
        yield f"only a sketch of {words.listed(sketched)} is now stored"
    for rule in sorted({str(y.up_to) for x, y in kept if y.up_to and y.up_to != x.up_to}):
        paths = [name + y.path for x, y in kept if str(y.up_to) == rule != str(x.up_to)]
        yield f"{words.listed(paths)} may now differ under the rule {rule}"
    yield from tolerance_lines(name, [x for x in tolerance_changes(old, new) if x.is_looser])


def _has_lost_bits(old: Entry, new: Entry) -> bool:
    """Tell whether a record without bits has come for a device that had only bitwise ones."""
    had_bits = {record.name: record.bits is not None for record in old.records}
    lax = {(x.case, x.device) for x in old.records if x.bits is None}
    strict = {(x.case, x.device) for x in old.records} - lax
    return any(
        had_bits.get(record.name, (record.case, record.device) in strict)
        for record in new.records
        if record.bits is None
    )


def tolerance_changes(old: Version, new: Version) -> list[ToleranceChange]:
    """Return the arrays whose tolerance has another source, or is clearly wider."""
    before = {array.path: array for array in old.entry.arrays}
    cases = [None, *(case for case in old.entry.cases if case in new.entry.cases)]
    changes: dict[str, ToleranceChange] = {}
    for now in new.entry.arrays:
        was = before.get(now.path)
        if was is None or was.dtype != now.dtype or now.exact:
            continue
        # A first tolerance for TF32 replaces a check that no right result could pass there.
        extents = [None, *(extent for extent in now.tf32 if extent in was.tf32)]
        for case, tf32 in product(cases if now.case_tolerances else [None], extents):
            allowances = old.allowance(was, case, tf32), new.allowance(now, case, tf32)
            change = _compare(was, allowances[0], now, allowances[1])
            if change and (change.is_looser or now.path not in changes):
                changes[now.path] = change
    return list(changes.values())


def _compare(
    was: StoredArray, old: Allowance, now: StoredArray, new: Allowance
) -> ToleranceChange | None:
    """Compare two allowances at the largest element, and at zero if the rule is another."""
    is_same_rule = old.source == new.source
    is_measured = bool(now.tolerance and now.tolerance.source == new.source)
    factor = _MEASUREMENT_SLACK if is_same_rule or is_measured else 1
    # A tolerance that has only grown with its value is as strict as before.
    growth = max(now.magnitude / was.magnitude, 1) if was.magnitude else 1
    errors = [(allowed_at(old, was.magnitude), allowed_at(new, now.magnitude))]
    if factor == 1:
        errors.append((allowed_at(old, 0), allowed_at(new, 0)))
    looser = [(x, y) for x, y in errors if y > factor * growth * x]
    if is_same_rule and not looser:
        return None
    return ToleranceChange(now.path, old.source, new.source, *(looser or errors)[0], bool(looser))


def tolerance_lines(name: str, changes: Sequence[ToleranceChange]) -> Iterator[str]:
    """Yield one sentence for all the arrays that went from one rule to the same other."""
    groups: dict[tuple[str, str], list[ToleranceChange]] = {}
    for change in changes:
        groups.setdefault((change.old_source, change.new_source), []).append(change)
    for (old, new), group in groups.items():
        widest = max(group, key=lambda change: change.new_error)
        how = f"comes from a new {new}" if old == new else f"was {old}, and is now {new}"
        which = name + widest.path if len(group) > 1 else "it"
        yield (
            f"the tolerance of {words.listed([name + x.path for x in group])} {how}: {which} "
            f"allowed an error of {widest.old_error:.2g}, and allows {widest.new_error:.2g}"
        )
