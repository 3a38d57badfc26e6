"""Choosing between the bitwise and the tolerant comparison, and running it."""

from pytest_numgold.compare.nests import Comparison
from pytest_numgold.compare.records import Check, Reason
from pytest_numgold.environment import matching
from pytest_numgold.environment.record import Environment
from pytest_numgold.golden.observation import Asserted
from pytest_numgold.golden.policy import Policy
from pytest_numgold.store.arrays import Reader
from pytest_numgold.store.folder import Folder
from pytest_numgold.store.manifest import Entry
from pytest_numgold.values.encoding import digest, digest_expecting

__tracebackhide__ = True


def check_entry(
    asserted: Asserted,
    environment: Environment,
    entry: Entry,
    folder: Folder,
    path: str,
    policy: Policy,
) -> Check:
    """`entry` belongs to the manifest at `path`."""
    recorded = [(x.digests, folder.environment(x.environment)) for x in entry.records]
    own = [bits for bits, other in recorded if bits and matching.matches(other, environment)]
    check = Check(asserted.name, "tolerance", False, environment, traced=asserted.traced)
    check.recorded_widths = [width for x in entry.records if (width := x.usual_width)]
    if not own and recorded:
        drifts = (matching.drift(other, environment) for _, other in recorded)
        check.drift = min(drifts, key=len)

    if policy.mode == "tolerance":
        check.reason = Reason.FORCED_TOLERANCE
    elif asserted.varies:
        check.reason = asserted.varies
    elif own:
        check.method, check.reason = "bitwise", Reason.RECORDED
    elif policy.mode == "bitwise":
        check.method, check.reason = "bitwise", Reason.FORCED_BITWISE
        own = [entry.reference_digests, *(bits for bits, _ in recorded if bits)]
    elif check.drift:
        check.reason = Reason.UNRECORDED
    else:
        check.reason = Reason.RECORDED_AS_VARYING

    if check.method == "bitwise":
        _compare_bits(check, asserted, entry, own, folder, path, policy)
    else:
        references = folder.references(path, entry)
        check.differences = _comparison(asserted, environment, policy).run(
            asserted.stored_form, references, whole_shapes=_shapes(asserted)
        )
        check.passed = not check.failures
        if policy.report:
            check.digests = {inner: digest(leaf) for inner, leaf in asserted.leaves.items()}
    # An edited dtype or shape is damage, and no fault of the test.
    misfits = {found.path for found in check.differences if found.problem}
    for array in entry.arrays:
        if array.path in misfits:
            Reader(folder.files, path, array).verify()
    return check


def _compare_bits(
    check: Check,
    asserted: Asserted,
    entry: Entry,
    candidates: list[dict[str, str]],
    folder: Folder,
    path: str,
    policy: Policy,
) -> None:
    check.digests = digests = {
        inner: digest_expecting(leaf, {bits[inner] for bits in candidates if inner in bits})
        for inner, leaf in asserted.leaves.items()
    }
    expected = max(candidates, key=lambda bits: len(bits.items() & digests.items()))
    same = {
        array.path
        for array in entry.arrays
        if (leaf := asserted.leaves.get(array.path))
        and (leaf.dtype, leaf.shape) == (array.dtype, array.whole_shape)
        and digests[array.path] == expected.get(array.path)
    }
    for array in entry.arrays:
        if array.path in same:
            Reader(folder.files, path, array).verify_cheaply()
    check.passed = len(same) == len(entry.arrays) == len(digests)
    if check.passed:
        return
    references = {k: v for k, v in folder.references(path, entry).items() if k not in same}
    check.differences = _comparison(asserted, check.environment, policy).run(
        {inner: leaf for inner, leaf in asserted.stored_form.items() if inner not in same},
        references,
        other_bits=True,
        whole_shapes=_shapes(asserted),
    )
    check.reference_is_own = asserted.traced or all(
        expected.get(array.path) == array.digest for array in entry.arrays if array.path not in same
    )


def _comparison(asserted: Asserted, environment: Environment, policy: Policy) -> Comparison:
    tf32 = bool(matching.tf32_switches(environment))
    return Comparison(asserted.rule, policy.defaults, tf32=tf32, pictures=policy.report)


def _shapes(asserted: Asserted) -> dict[str, tuple[int, ...]]:
    return {path: leaf.shape for path, leaf in asserted.leaves.items()}
