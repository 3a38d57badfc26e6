"""This module checks a value against its stored golden, bit for bit or within tolerance."""

from collections.abc import Collection, Iterator

from pytest_numgold.check.capture import Capture
from pytest_numgold.check.context import Settings
from pytest_numgold.check.decide import Decision, Records, decide, records_for
from pytest_numgold.compare.differences import TF32_SOURCE
from pytest_numgold.compare.values import Comparison
from pytest_numgold.environment import matching
from pytest_numgold.environment.suspects import by_suspicion
from pytest_numgold.report.notices import blind_check_texts, growth_text
from pytest_numgold.results import Check, Notice, Reason, Topic
from pytest_numgold.store.arrays import Reader
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.manifest import Record
from pytest_numgold.store.names import environment_path

__tracebackhide__ = True

_LOOSE_SHARE = 0.1  # of the magnitude: a tolerance beyond it checks hardly one digit
_BITWISE = (Reason.RECORDED, Reason.FORCED_BITWISE)
_UNRECORDED = (Reason.UNRECORDED, Reason.UNRECORDED_CASE)


def check_stored(capture: Capture, golden: Golden, settings: Settings) -> Check:
    """Check a capture, which must follow the rules of the golden's format."""
    environment = capture.environment
    golden = golden.for_environment(environment)
    records = records_for(golden.entry, capture.case, environment, golden.folder.environment)
    # Hashing a large value takes time, and here its bits don't count.
    decision = Decision.VARYING if settings.mode == "tolerance" else decide(capture, records)
    reason = _reason(capture, records, decision, settings)
    known_bits = reason in _UNRECORDED and _is_vouched_for(capture, records, decision)
    differences = []
    reference_is_own = True
    passed = True
    same = set(capture.leaves)  # the arrays that are known to have the right bits
    if known_bits:
        comparison = comparison_for(capture, golden, settings)
        differences = comparison.of_equals(capture.leaves, golden.references)
    elif reason not in _BITWISE:
        same = set()
        comparison = comparison_for(capture, golden, settings)
        differences = comparison.run(capture.stored_form, golden.references)
        passed = not any(found.failed for found in differences)
    elif decision is not Decision.SAME and not _has_any_recorded_bits(capture, records, reason):
        passed = False
        same, reference_is_own = _unmoved(capture, records)
        comparison = comparison_for(capture, golden, settings)._replace(advises=False)
        differences = comparison.run(capture.stored_form, golden.references, same=same)
    for reader in _readers(golden, same):
        reader.verify_cheaply()
    # An edited dtype or shape is damage, and no fault of the test.
    for reader in _readers(golden, {found.path for found in differences if found.problem}):
        reader.verify()
    others = [other for _, other in records.usable]
    drifts = [] if records.own else [matching.drift(other, environment) for other in others]
    drift = min(drifts, key=len, default=[])
    widths = set() if passed else set(map(matching.usual_width, others))
    is_reported = settings.report is not None
    return Check(
        name=capture.name,
        method="bitwise" if reason in _BITWISE else "tolerance",
        passed=passed,
        environment=environment,
        reason=reason,
        drift=drift if passed else by_suspicion(drift),
        differences=differences,
        digests=capture.digests if is_reported else {},
        recorded_widths=sorted(filter(None, widths)),
        reference_is_own=reference_is_own,
        traced=capture.traced,
        known_bits=known_bits,
        allows_tf32=any(x.allowance and x.allowance.source == TF32_SOURCE for x in differences),
        points=[*capture.leaves] if is_reported and capture.traced and not passed else [],
    )


def comparison_for(capture: Capture, golden: Golden, settings: Settings) -> Comparison:
    """Return the comparison that applies between a capture and its golden."""
    # A later case may have other dtypes than the first, but it has to keep its own.
    entry = golden.entry
    dtypes = " ".join(sorted({x.dtype for x in capture.leaves.values()}))
    is_later_case = capture.case not in (None, entry.first_case)
    return Comparison(
        rules=capture.rules,
        defaults=settings.defaults,
        mixed_dtypes=is_later_case and entry.cases.get(capture.case or "", dtypes) == dtypes,
        pictures=settings.report is not None,
        traced=capture.traced,
    )


def _reason(capture: Capture, records: Records, decision: Decision, settings: Settings) -> Reason:
    """Return why the check is bitwise, or why it is by tolerance."""
    if settings.mode == "tolerance":
        return Reason.FORCED_TOLERANCE
    if capture.varies:
        return capture.varies
    if records.own and decision is not Decision.SAME and settings.accepts:
        return Reason.ACCEPTING
    if decision in (Decision.SAME, Decision.MOVED):
        return Reason.RECORDED
    if settings.mode == "bitwise":
        return Reason.FORCED_BITWISE
    if records.is_outdated:
        return Reason.OUTDATED
    if any(matching.matches(other, capture.environment) for _, other in records.usable):
        return Reason.RECORDED_AS_VARYING
    if records.usable:
        return Reason.UNRECORDED
    if capture.case and all(record.case != capture.case for record in records.entry.records):
        return Reason.UNRECORDED_CASE
    return Reason.UNUSABLE_RECORD


def _is_vouched_for(capture: Capture, records: Records, decision: Decision) -> bool:
    """Tell whether these very bits have passed the tolerance that is asked for now."""
    entry = records.entry
    return decision is Decision.KNOWN and (
        capture.quick_bits == entry.reference_bits or capture.rules == entry.rules
    )


def _with_bits(records: Records) -> list[Record]:
    return [record for record, _ in records.usable if record.bits]


def _has_any_recorded_bits(capture: Capture, records: Records, reason: Reason) -> bool:
    wanted = [records.entry.reference_bits, *(record.bits for record in _with_bits(records))]
    return reason is Reason.FORCED_BITWISE and capture.has_bits(wanted)


def _unmoved(capture: Capture, records: Records) -> tuple[set[str], bool]:
    """Return the arrays that have the nearest record's bits.

    The second result tells whether that record's other arrays are those of the reference.
    """
    entry = records.entry
    leaves = capture.leaves

    def agreeing(starts: dict[str, str]) -> set[str]:
        return {
            x.path
            for x in entry.arrays
            if (leaf := leaves.get(x.path))
            and (leaf.dtype, leaf.shape) == (x.dtype, x.whole_shape)
            and capture.digests[x.path].startswith(starts.get(x.path, "unknown"))
        }

    of_reference = {array.path: array.digest for array in entry.arrays}
    candidates = map(entry.digest_starts, records.own or _with_bits(records))
    starts = max(candidates, key=lambda x: len(agreeing(x)), default=of_reference)
    same = agreeing(starts)
    reference_is_own = capture.traced or all(
        whole.startswith(starts.get(path, "unknown"))
        for path, whole in of_reference.items()
        if path not in same
    )
    # The start of a digest may agree by chance, but the value as a whole is known to differ.
    if same == leaves.keys() == of_reference.keys():
        same = set()
    return same, reference_is_own


def _readers(golden: Golden, paths: Collection[str]) -> list[Reader]:
    arrays = (array for array in golden.entry.arrays if array.path in paths)
    return [Reader(golden.folder.files, golden.path, array) for array in arrays]


def tolerance_notices(check: Check, capture: Capture, golden: Golden) -> Iterator[Notice]:
    """Say what a check by tolerance may have missed, and why it wasn't bitwise."""
    if check.passed:
        for topic, is_blind in ((Topic.EMPTY, True), (Topic.RECORD, False)):
            arrays = [found for found in check.differences if found.is_blind == is_blind]
            yield from (Notice(topic, text) for text in blind_check_texts(check.name, arrays))
        for found in check.differences:
            allowance = found.allowance
            if allowance and allowance.growth and allowance.atol > _LOOSE_SHARE * found.magnitude:
                text = growth_text(check.name + found.path, allowance, found.magnitude, found.shape)
                yield Notice(Topic.RECORD, text)
                break  # one array speaks for the others
    if capture.varies:
        return
    reference = golden.entry.reference
    for record in (x for x in golden.entry.records if x.case == capture.case):
        other = golden.folder.environment(record.environment)
        if other is None:
            file = golden.folder.files.show(environment_path(record.environment))
            text = f"{file} is missing, so a record can't be used. Restore it from git."
            yield Notice(Topic.RECORD, text)
        elif record.reference != reference and matching.matches(other, capture.environment):
            yield Notice(
                Topic.RECORD,
                f"this environment's record of {check.name!r} was made for another reference, "
                "as after a merge, so the tolerance applied. --add-goldens renews the record.",
            )
