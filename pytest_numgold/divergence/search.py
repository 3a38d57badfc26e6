"""Goes from runs that differ to the operators or the line that made them differ."""

import linecache
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from pytest_numgold.compare.findings import Explanation, Fault, Finding, Line
from pytest_numgold.divergence.instruments import Instrument, InstrumentResult, Replaying, Spooling
from pytest_numgold.divergence.steps import first_differences
from pytest_numgold.runtime.imports import installed_path
from pytest_numgold.runtime.scratch import EXCHANGE_PREFIX

# A function of this type makes one run under an instrument at a width. Runs with one number may
# share a process.
Run = Callable[[Instrument, int | None, int], InstrumentResult]

COMPILED_NOTE = (
    "Operators can't be seen inside the graphs of torch.compile, so those were examined as they "
    "run without it. Lines were compared with the compiled code running."
)
_OUTSIDE_NOTE = (
    "Each torch operator repeats its bits, so the difference arises outside them: in Python, "
    "in another library or in a custom kernel."
)


def explain(
    run: Run,
    widths: Sequence[int | None],
    *,
    has_torch: bool | None = None,
    repeats: int = 2,
    thorough: bool = False,
    varies: bool = True,
) -> Explanation:
    """Find why a computation's bits differ between runs or widths.

    Each operator is replayed first. If none is guilty of what `varies`, whole runs are compared
    step by step.
    """
    seen = InstrumentResult()
    if has_torch is None:
        has_torch = "torch" in sys.modules
    if has_torch:
        seen = run(Replaying([x for x in widths if x], thorough=thorough), widths[0], 0)
    found = Explanation(seen.findings, operators=seen.operators)
    if seen.compiled_code:
        found.notes.append(COMPILED_NOTE)
    has_culprit = any(x.fault in (Fault.RUN, Fault.WIDTH) for x in seen.findings)
    if varies and (seen.compiled_code or not has_culprit):
        operators = has_torch and not seen.compiled_code
        with TemporaryDirectory(prefix=EXCHANGE_PREFIX) as folder:
            divergences = _divergences(run, widths, repeats, Path(folder), operators=operators)
            found.findings += next(filter(None, divergences), [])
        if any(finding.fault is Fault.INPUTS for finding in found.findings):
            found.notes.append(_OUTSIDE_NOTE)
    found.findings = list(map(located, found.findings))
    return found


def _divergences(
    run: Run, widths: Sequence[int | None], repeats: int, folder: Path, *, operators: bool
) -> Iterator[list[Finding]]:
    """Yield where each two runs part.

    Variation from run to run comes first, since it would part the widths too.
    """

    @cache
    def spool(width: int | None, number: int) -> Path:
        path = folder / f"{width}-{number}"
        run(Spooling(path, operators=operators), width, number)
        return path

    for width in widths:
        condition = "between two runs" + (f" at width {width}" if width else "")
        for number in range(2, repeats + 1):
            yield first_differences(spool(width, 1), spool(width, number), condition)
    for width in widths[1:]:
        condition = f"between widths {widths[0]} and {width}"
        yield first_differences(spool(widths[0], 1), spool(width, 1), condition)


def located(finding: Finding) -> Finding:
    """Add a finding's line of source, and make its paths mean the same on another machine."""
    site = finding.site
    if site.line:
        finding.source = linecache.getline(site.line.file, site.line.number).strip()
    finding.site = replace(site, line=_shortened(site.line), caller=_shortened(site.caller))
    return finding


def _shortened(line: Line | None) -> Line | None:
    """Make a line's path relative to site-packages, or else to the working directory."""
    if line is None:
        return None
    path = Path(line.file)
    if installed := installed_path(path):
        path = installed
    elif path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return Line(path.as_posix(), line.number)
