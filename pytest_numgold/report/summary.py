"""Words the lines that sum up the checks of a run."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from pytest_numgold.compare.findings import Explanation
from pytest_numgold.report import accuracy, words
from pytest_numgold.report.commands import mv_commands
from pytest_numgold.report.explanations import explained_lines
from pytest_numgold.report.model import environment_changes, movements
from pytest_numgold.report.notices import notice_lines
from pytest_numgold.results import BaseVerdict, Check, Reason, TestRun

# Every run prints the summary, so its lists are short.
_CLOSEST = 3
_MOST_PROBLEMS = 3
_COMPARED = (
    BaseVerdict.SAME,
    BaseVerdict.WITHIN_VARIATION,
    BaseVerdict.MOVED,
    BaseVerdict.UNREPEATABLE,
    BaseVerdict.ACCEPTED,
)


def summary_lines(
    results: Sequence[TestRun], explained: Mapping[str, Explanation], *, strict: bool
) -> Iterator[str]:
    yield from _check_lines(results)
    yield from accuracy.summary_lines(results)
    yield from notice_lines(results, strict=strict)
    yield from explained_lines(explained)


def _checks_of(results: Sequence[TestRun]) -> list[Check]:
    """Return all checks, except those that failed in a test that was expected to."""
    return [
        x for run in results for x in run.checks if x.passed or run.has_failed or not run.is_xfail
    ]


def _check_lines(results: Sequence[TestRun]) -> Iterator[str]:
    checks = _checks_of(results)
    # Keep the order of the failures, which lead with what is most likely to matter.
    failed = dict.fromkeys(
        x for check in checks if not check.passed for x in map(tuple, check.drift)
    )
    changes = [(name.removesuffix(".version"), *rest) for name, *rest in failed if name != "width"]
    changes += [x[:3] for x in environment_changes(checks) if x.is_version]
    if listed := [words.change(*change) for change in dict.fromkeys(changes)]:
        yield f"changed since the recording: {words.clipped(', '.join(listed), 1000)}"
    yield from _compared_total(checks)
    yield from _against_lines(results)
    yield from (f"  {line}" for line in reason_lines(checks))
    if closest := [x for x in movements(results) if x.passed][:_CLOSEST]:
        yield "closest to their limit:"
        yield from (f"  {words.share(x.found.share):>4}  {x.test}  {x.array}" for x in closest)
    yield from _other_totals(checks)


def total_lines(results: Sequence[TestRun]) -> list[str]:
    """Return the counts of checks alone, for the head of a report."""
    checks = _checks_of(results)
    against = (line.strip() for line in _against_lines(results))
    return [*_compared_total(checks), *against, *_other_totals(checks)]


def reason_lines(checks: Sequence[Check]) -> Iterator[str]:
    """Say why checks were by tolerance, the most common reasons first."""
    reasons = Counter(reason_of(check) for check in checks if check.method == "tolerance")
    for reason, number in sorted(reasons.items(), key=lambda item: (-item[1], item[0]))[:5]:
        yield f"{number:,} by tolerance: {reason}"
    if known := sum(check.known_bits for check in checks):
        yield f"{known:,} of those had the same bits as a recorded environment"
    if wider := sum(check.allows_tf32 for check in checks if check.method == "tolerance"):
        yield f"{wider:,} of those got the wider tolerance for TF32, since that is on here"


def _compared_total(checks: Sequence[Check]) -> Iterator[str]:
    methods = Counter(check.method for check in checks)
    if compared := methods["bitwise"] + methods["tolerance"]:
        failed = sum(not x.passed for x in checks if x.method in ("bitwise", "tolerance"))
        counts = f"{methods['bitwise']:,} bitwise, {methods['tolerance']:,} by tolerance"
        if failed:
            counts += f"; {failed} failed"
        yield f"{words.count(compared, 'check')}: {counts}"


def _against_lines(results: Sequence[TestRun]) -> Iterator[str]:
    """Count the checks that were compared with a base, and say why others weren't."""
    found = [(x, check.against) for x in results for check in x.checks if check.against]
    if not found:
        return
    base = found[0][1].base
    verdicts = Counter(against.verdict for _, against in found)
    passed = (x.against for result in results for x in result.checks if x.passed and x.against)
    yield f"  {sum(x.verdict is BaseVerdict.SAME for x in passed):,} bitwise against {base}"
    if varying := verdicts[BaseVerdict.WITHIN_VARIATION]:
        yield f"  {varying:,} as near to {base} as one run is to the next"
    if moved := verdicts[BaseVerdict.MOVED]:
        yield f"  {moved:,} moved since {base}"
    if accepted := verdicts[BaseVerdict.ACCEPTED]:
        yield f"  {accepted:,} moved by rounding since {base}, and the change was accepted"
    for verdict in (x for x in BaseVerdict if verdicts[x] and x not in _COMPARED):
        yield f"  {verdicts[verdict]:,} not compared with {base}: {verdict.value}"
        if verdict is BaseVerdict.CANT_RUN:
            problems = {x.problem: result.test for result, x in found if x.verdict is verdict}
            for problem, test in list(problems.items())[:_MOST_PROBLEMS]:
                yield from (f"    {line}" for line in f"{test}: {problem}".splitlines())


def _other_totals(checks: Sequence[Check]) -> Iterator[str]:
    methods = Counter(check.method for check in checks)
    if methods["repeat"]:
        yield f"{words.count(methods['repeat'], 'value')} varied from run to run"
    if new := sum(x.method == "missing" and not x.move for x in checks):
        yield f"{words.count(new, 'check')} had no golden: use --regen-goldens"
    if commands := mv_commands(checks):
        yield "some goldens seem to belong to tests that now have other ids. To move them:"
        yield from (f"  {command}" for command in commands)


def reason_of(check: Check) -> str:
    """Say why one check was by tolerance, and how to make it bitwise."""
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
