"""This search names the line and the library that move a value between two Pythons."""

import linecache
from collections.abc import Sequence
from pathlib import Path

from pytest_numgold.compare.findings import Line
from pytest_numgold.divergence.steps import Samples, Sampling, first_moved_lines
from pytest_numgold.moved import Place, Verdict
from pytest_numgold.moves.blame import Blame, Findings
from pytest_numgold.moves.history import Move
from pytest_numgold.moves.verdicts import UNJUDGED
from pytest_numgold.report.evidence import library_text
from pytest_numgold.rerun.runs import Runs
from pytest_numgold.rerun.versions import WORKING_TREE
from pytest_numgold.store.layout import path_from
from pytest_numgold.versions.interpreter import Interpreter
from pytest_numgold.versions.project import own_code


def blame_lines(runs: Runs, base: Interpreter, moves: Sequence[Move], findings: Findings) -> None:
    """Blame each move on the first line that moved as far as it did."""
    findings.unexplained |= {move.id for move in moves}
    tests = sorted({move.id.test for move in moves})
    olds, news = runs.observe([base, WORKING_TREE], tests, Sampling())
    modules: set[str] = set()
    for move in moves:
        old, new = olds[move.id.test], news[move.id.test]
        if not (old and new):
            continue
        modules |= old.modules | new.modules
        line, beyond_rounding = first_moved_lines(old, new)
        judgement = move.judgement or UNJUDGED
        if judgement.verdict is not Verdict.ROUNDING:
            line = beyond_rounding or line
        if line:
            place = _place(line, new, base, runs.reruns.context.root)
            findings.blames.append(Blame((place,), {move.id: judgement}))
            findings.unexplained.remove(move.id)
    libraries = sorted(set(map(base.library, modules)))
    findings.libraries = [
        library_text(name, old, new) for name, old, new in libraries if old != new
    ]


def _place(line: Line, samples: Samples, base: Interpreter, root: Path) -> Place:
    own = own_code(root)
    # A line that calls no library has only Python itself to blame.
    libraries = dict.fromkeys(map(base.library, samples.libraries[line] or ["builtins"]))
    return Place(
        file=path_from(own.top if own else root, Path(line.file).resolve()),
        lines=(line.number, line.number),
        definition=samples.functions[line],
        diff=(f"  {linecache.getline(line.file, line.number).strip()}",),
        library=", ".join(library_text(*library) for library in libraries),
    )
