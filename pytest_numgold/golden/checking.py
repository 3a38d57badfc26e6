"""Choosing between the bitwise and the tolerant comparison, and running it."""

from collections.abc import Callable, Collection, Iterator, Sequence

from pytest_numgold.compare.records import Check, Notice, Reason, Topic
from pytest_numgold.compare.values import Comparison
from pytest_numgold.environment import matching
from pytest_numgold.environment.fields import Environment
from pytest_numgold.golden.observation import Capture
from pytest_numgold.golden.policy import Policy
from pytest_numgold.report.notices import blind_check_texts
from pytest_numgold.store.arrays import Reader
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.manifest import Record, bits_of
from pytest_numgold.store.names import environment_path
from pytest_numgold.values.encoding import digest, raw_digest
from pytest_numgold.values.leaf import Leaf

__tracebackhide__ = True


_UNRECORDED = (Reason.UNRECORDED, Reason.UNRECORDED_CASE)


class Checker:
    """Of one value against one entry."""

    def __init__(
        self, asserted: Capture, environment: Environment, golden: Golden, policy: Policy
    ) -> None:
        self.asserted, self.environment = asserted.as_recorded(golden.entry), environment
        self._lacks_labels = self.asserted.leaves.keys() != asserted.leaves.keys()
        self.golden, self.policy = golden, policy
        entry = golden.entry
        self._reference = entry.reference
        records = (record for record in entry.records if record.case == asserted.case)
        self._records = [(x, golden.folder.environment(x.environment)) for x in records]
        self._usable = [
            (record, other)
            for record, other in self._records
            if other is not None and record.reference == self._reference
        ]

    def run(self) -> Check:
        own = [
            x for x, other in self._usable if x.bits and matching.matches(other, self.environment)
        ]
        asserted = self.asserted
        check = Check(asserted.name, "tolerance", False, self.environment, traced=asserted.traced)
        if not own and self._usable:
            drifts = (matching.drift(other, self.environment) for _, other in self._usable)
            check.drift = min(drifts, key=len)
        check.reason = self._reason(own, check)
        if check.reason in (Reason.RECORDED, Reason.FORCED_BITWISE):
            self._compare_bits(check, own)
        elif not (check.reason in _UNRECORDED and self._has_known_bits(check)):
            self._compare_numbers(check)
        if not check.passed:
            widths = {matching.usual_width(other) for _, other in self._usable}
            check.recorded_widths = sorted(filter(None, widths))
        # An edited dtype or shape is damage, and no fault of the test.
        for reader in self._readers({found.path for found in check.differences if found.problem}):
            reader.verify()
        return check

    def notices(self, check: Check) -> Iterator[Notice]:
        if self._lacks_labels:
            yield Notice(
                Topic.RECORD,
                f"the golden {check.name!r} is from a release that stored less of this type. "
                "Recording it again with --regen-goldens will check its labels and units too.",
            )
        if check.method == "bitwise":
            return
        if check.passed:
            for topic, is_blind in ((Topic.EMPTY, True), (Topic.RECORD, False)):
                arrays = [found for found in check.differences if found.is_blind == is_blind]
                yield from (Notice(topic, text) for text in blind_check_texts(check.name, arrays))
        for record, other in self._records if not self.asserted.varies else ():
            if other is None:
                file = self.golden.folder.files.show(environment_path(record.environment))
                text = f"{file} is missing, so a record can't be used. Restore it from git."
                yield Notice(Topic.RECORD, text)
            elif record.reference != self._reference and matching.matches(other, self.environment):
                yield Notice(
                    Topic.RECORD,
                    f"this environment's record of {check.name!r} was made for another reference, "
                    "as after a merge, so the tolerance applied. --add-goldens renews the record.",
                )

    def _reason(self, own: list[Record], check: Check) -> Reason:
        if self.policy.mode == "tolerance":
            return Reason.FORCED_TOLERANCE
        if self.asserted.varies:
            return self.asserted.varies
        may_move = own and (self.policy.accepts_bits or all(record.outdated for record in own))
        if may_move and not _has_bits(self.asserted, {record.bits for record in own})[0]:
            return Reason.ACCEPTING if self.policy.accepts_bits else Reason.OUTDATED
        if own:
            return Reason.RECORDED
        if self.policy.mode == "bitwise":
            return Reason.FORCED_BITWISE
        if check.drift:
            return Reason.UNRECORDED
        if self.asserted.case and not self._records:
            return Reason.UNRECORDED_CASE
        return Reason.RECORDED_AS_VARYING if self._usable else Reason.UNUSABLE_RECORD

    def _has_known_bits(self, check: Check) -> bool:
        """Bits that another environment has recorded were within tolerance then."""
        entry, leaves = self.golden.entry, self.asserted.leaves
        known = {entry.reference_bits}
        if self.asserted.rules == entry.rules:
            known |= {record.bits for record, _ in self._usable if record.bits}
        found, digests = _has_bits(self.asserted, known, (raw_digest,))
        if not found:
            return False
        check.passed, check.known_bits, check.digests = True, True, digests
        for reader in self._readers(leaves):
            reader.verify_cheaply()
        check.differences = self.comparison.of_equals(leaves, self.golden.references)
        return True

    def _compare_numbers(self, check: Check) -> None:
        check.differences = self.comparison.run(self.asserted.stored_form, self.golden.references)
        check.passed = not check.failures
        if self.policy.report:
            check.digests = {path: digest(leaf) for path, leaf in self.asserted.leaves.items()}

    def _compare_bits(self, check: Check, own: list[Record]) -> None:
        entry, check.method = self.golden.entry, "bitwise"
        candidates = own or [record for record, _ in self._usable if record.bits]
        wanted = {x.bits for x in candidates} | (set() if own else {entry.reference_bits})
        check.passed, check.digests = _has_bits(self.asserted, wanted)
        same = check.digests.keys() if check.passed else self._unmoved(check, candidates)
        for reader in self._readers(same):
            reader.verify_cheaply()
        if not check.passed:
            stored_form, references = self.asserted.stored_form, self.golden.references
            check.differences = self.comparison.run(stored_form, references, same=same)

    def _unmoved(self, check: Check, candidates: list[Record]) -> set[str]:
        """The arrays whose bits are as the nearest record has them."""
        entry, leaves = self.golden.entry, self.asserted.leaves

        def agreeing(starts: dict[str, str]) -> set[str]:
            return {
                x.path
                for x in entry.arrays
                if (leaf := leaves.get(x.path))
                and (leaf.dtype, leaf.shape) == (x.dtype, x.whole_shape)
                and check.digests[x.path].startswith(starts.get(x.path, "unknown"))
            }

        of_reference = {array.path: array.digest for array in entry.arrays}
        starts = max(
            map(entry.digest_starts, candidates),
            key=lambda x: len(agreeing(x)),
            default=of_reference,
        )
        same = agreeing(starts)
        check.reference_is_own = check.traced or all(
            whole.startswith(starts.get(path, "unknown"))
            for path, whole in of_reference.items()
            if path not in same
        )
        # The start of a digest may agree by chance, but the value as a whole is known to differ.
        return set() if same == leaves.keys() == of_reference.keys() else same

    def _readers(self, paths: Collection[str]) -> Iterator[Reader]:
        entry, folder, manifest, _ = self.golden
        return (Reader(folder.files, manifest, x) for x in entry.arrays if x.path in paths)

    @property
    def comparison(self) -> Comparison:
        tf32, policy = bool(matching.tf32_switches(self.environment)), self.policy
        return Comparison(
            self.asserted.rules, policy.defaults, self._may_mix_dtypes(), tf32, policy.report
        )

    def _may_mix_dtypes(self) -> bool:
        """A later case may have other dtypes than the first, but it has to keep its own."""
        entry, case = self.golden.entry, self.asserted.case
        if case in (None, entry.first_case):
            return False
        dtypes = " ".join(sorted({leaf.dtype for leaf in self.asserted.leaves.values()}))
        return entry.cases.get(case or "", dtypes) == dtypes


def _has_bits(
    asserted: Capture,
    wanted: Collection[str | None],
    hashes: Sequence[Callable[[Leaf], str]] = (raw_digest, digest),
) -> tuple[bool, dict[str, str]]:
    """Whether the value's bits are among `wanted`, and the digests of its arrays."""
    leaves = asserted.leaves
    for hashed in hashes:
        digests = {path: hashed(leaf) for path, leaf in leaves.items()}
        if (
            bits_of({path: (x.dtype, x.shape, digests[path]) for path, x in leaves.items()})
            in wanted
        ):
            return True, digests
    return False, digests
