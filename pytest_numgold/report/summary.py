"""The end of a run, and the output of `numgold diff`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_numgold.compare.records import Change, Check, Reason, TestResult, Verdict
from pytest_numgold.report import words

_CLOSEST = 3
_MOST_CHANGES = 30
_MOST_PROBLEMS = 3


def check_lines(results: Sequence[TestResult]) -> Iterator[str]:
    checks = [check for result in results for check in result.checks]
    yield from _compared_total(checks)
    yield from _against_lines(results)
    reasons = Counter(_reason(check) for check in checks if check.method == "tolerance")
    for reason, number in sorted(reasons.items(), key=lambda item: (-item[1], item[0]))[:5]:
        yield f"  {number:,} by tolerance: {reason}"
    if known := sum(check.known_bits for check in checks):
        yield f"  in all, {known:,} of those had the same bits as a recorded environment"
    yield from _closest_lines(results)
    yield from _other_totals(checks)


def total_lines(results: Sequence[TestResult]) -> list[str]:
    checks = [check for result in results for check in result.checks]
    return [*_compared_total(checks), *_other_totals(checks)]


def _compared_total(checks: Sequence[Check]) -> Iterator[str]:
    methods = Counter(check.method for check in checks)
    if compared := methods["bitwise"] + methods["tolerance"]:
        failed = sum(not x.passed for x in checks if x.method in ("bitwise", "tolerance"))
        counts = f"{methods['bitwise']:,} bitwise, {methods['tolerance']:,} by tolerance"
        yield f"{words.count(compared, 'check')}: {counts}" + (
            f"; {failed} failed" if failed else ""
        )


def _against_lines(results: Sequence[TestResult]) -> Iterator[str]:
    found = [(x, check.against) for x in results for check in x.checks if check.against]
    if not found:
        return
    base, verdicts = found[0][1].base, Counter(against.verdict for _, against in found)
    compared = (Verdict.SAME, Verdict.MOVED, Verdict.UNREPEATABLE)
    yield f"  {sum(verdicts[each] for each in compared):,} bitwise against {base}"
    for verdict in (x for x in Verdict if verdicts[x] and x not in compared):
        yield f"  {verdicts[verdict]:,} not compared with {base}: {verdict.value}"
        if verdict is Verdict.CANT_RUN:
            problems = {x.problem: result.test for result, x in found if x.verdict is verdict}
            for problem, test in list(problems.items())[:_MOST_PROBLEMS]:
                yield from (f"    {line}" for line in f"{test}: {problem}".splitlines())


def _other_totals(checks: Sequence[Check]) -> Iterator[str]:
    methods = Counter(check.method for check in checks)
    if methods["repeat"]:
        yield f"{words.count(methods['repeat'], 'value')} varied from run to run"
    if methods["missing"]:
        yield f"{words.count(methods['missing'], 'check')} had no golden: use --regen-goldens"


def _reason(check: Check) -> str:
    if check.reason is Reason.OUTDATED:
        return f"{check.reason.value}; --add-goldens records it again"
    if check.reason is Reason.UNRECORDED_CASE:
        return f"{check.reason.value}; --add-goldens records it"
    if check.reason is not Reason.UNRECORDED:
        return str(check.reason.value)
    name, old, new = check.drift[0]
    first = f"{name} {words.clipped(old, 40) or 'unset'} -> {words.clipped(new, 40) or 'unset'}"
    others = words.clipped("".join(f", {name}" for name, _, _ in check.drift[1:]), 80)
    return f"{check.reason.value} ({first}{others}); --add-goldens records it"


def _closest_lines(results: Sequence[TestResult]) -> Iterator[str]:
    shares = [
        (found.share, f"{test_label(result)}  {check.name}{found.path}")
        for result in results
        for check in result.checks
        if check.passed and (found := check.closest) and found.share
    ]
    if shares:
        yield "closest to their limit:"
    for share, label in sorted(shares, reverse=True)[:_CLOSEST]:
        yield f"  {words.share(share):>4}  {label}"


def test_label(result: TestResult) -> str:
    return result.test if result.width is None else f"{result.test}[width={result.width}]"


def change_lines(changes: Sequence[Change], *, all_of_them: bool) -> Iterator[str]:
    totals = Counter(change.action for change in changes)
    yield ", ".join(f"{number:,} {action}" for action, number in sorted(totals.items()))
    listed = [change for change in changes if change.action != "unchanged" or change.notes]
    # What a reviewer must see stays when a long list is cut.
    listed.sort(key=lambda x: (not x.has_warning, not x.differences))
    warned = sum(change.has_warning for change in listed)
    shown = listed if all_of_them else listed[: max(warned, _MOST_CHANGES)]
    for change in shown:
        yield f"  {change.action}: {change.test}  {change.name} ({words.size(change.nbytes)})"
        yield from (f"    {line}" for line in change_details(change))
    if len(listed) > len(shown):
        yield f"  and {len(listed) - len(shown):,} more; -v lists them"


def change_details(change: Change) -> Iterator[str]:
    moved = change.differences
    shown = moved[:3] if change.traced else sorted(moved, key=lambda x: x.tolerated)[:3]
    for found in shown:
        label = change.name + found.path
        if found.problem:
            yield f"{label} {found.problem}"
            continue
        cause = f"; likely {found.diagnosis}" if found.diagnosis else ""
        if not math.isfinite(found.largest_error):
            yield f"{label} changed in {words.count(found.changed, 'element')}{cause}"
            continue
        yield (
            f"{label} moved by up to {found.largest_error:.3g}, {found.relative_error:.2g} of its "
            f"magnitude (tolerance used: {words.share(found.share)}){cause}"
        )
    if len(moved) > len(shown):
        yield f"and {words.count(len(moved) - len(shown), 'more array')}"
    yield from change.notes
