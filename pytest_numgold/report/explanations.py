"""Words the lines of a message that say which operator or line changed the bits."""

from collections.abc import Iterator, Mapping, Sequence

from pytest_numgold.compare.findings import Explanation, Fault, Finding, Line
from pytest_numgold.report import words

EXPLAIN_ADVICE = "--golden-explain names the operator or the line."
WHY_ADVICE = (
    "Next: `pytest --lf --golden-explain` says what moved it, and whether it is only rounding."
)
AGREEMENT_ADVICE = (
    "Next: `pytest --lf --golden-explain` says whether it is only rounding, and measures a "
    "tolerance."
)
VARIATION_CURES = (
    "If it draws random numbers, seed them, as deterministic() does. If only its last bits vary, "
    "as under atomic additions, it can't be bitwise: use deterministic mode, or pass bitwise=False."
)
# A model may have hundreds of guilty operators. The terminal shows the first, and a report all.
_MOST_FINDINGS = 12


def explanation_lines(explanation: Explanation) -> Iterator[str]:
    for finding in explanation.findings[:_MOST_FINDINGS]:
        yield from finding_lines(finding)
    if rest := explanation.findings[_MOST_FINDINGS:]:
        yield f"and {len(rest):,} more, which --golden-report lists"
    yield from explanation.notes


def finding_lines(finding: Finding) -> Iterator[str]:
    """Say what is at fault, where it was called, and what is known to fix it."""
    site = finding.site
    subject = _place(site.line)
    if finding.fault is not Fault.LINE:
        shapes = ", ".join(map(words.index, finding.shapes))
        subject = f"{finding.operator} ({finding.dtype} {shapes})"
    yield f"{subject} {finding.fault.value}{_extent(finding)}"
    if finding.fault is not Fault.LINE:
        module = ""
        if site.module:
            module = f", in module {site.module}"
            if finding.other_modules:
                module += f" and {words.count(finding.other_modules, 'other')}"
        where = "in the backward pass of" if site.backward else "at"
        yield f"  {where} {_place(site.line)}{module}"
    if finding.source:
        yield f"    {words.clipped(finding.source, 200)}"
    if site.caller:
        yield f"  called from {_place(site.caller)}"
    if finding.cure:
        yield f"  Fix, which was tried and worked: {finding.cure}."


def culprits_text(findings: Sequence[Finding]) -> str:
    """Name the first operator or line of some, in a few words."""
    first, *others = findings
    place = _place(first.site.caller or first.site.line)
    text = f"{first.operator} at {place}" if first.operator else f"at {place}"
    return text + (f", and {words.count(len(others), 'more operator')}" if others else "")


def _place(line: Line | None) -> str:
    return f"{line.file}:{line.number}" if line else "an unknown line"


def _extent(finding: Finding) -> str:
    """Say when, how often and how far an operator was at fault."""
    parts = [finding.condition]
    if finding.calls:
        parts.append(f"in {finding.count:,} of {words.count(finding.calls, 'call')}")
    if finding.ulps:
        parts.append(f"by up to {words.ulps(finding.ulps)}")
    if finding.digits:
        parts.append(f"by {finding.digits:.1f} digits")
    return f": {', '.join(filter(None, parts))}" if any(parts) else ""


def explained_lines(found: Mapping[str, Explanation]) -> Iterator[str]:
    """Yield the summary's lines from the explanation of each test."""
    plain = [x for x in found.values() if not (x.findings or x.notes)]
    for key, explanation in found.items():
        if explanation.findings or explanation.notes:
            yield f"explained {key}:"
            yield from (f"  {line}" for line in explanation_lines(explanation))
    if plain:
        operators = words.count(sum(each.operators for each in plain), "operator call")
        yield (
            f"nothing to explain in {words.count(len(plain), 'test')}: {operators} and the "
            "asserted values gave the same bits in each run and at each selected width"
        )
