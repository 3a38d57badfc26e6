"""Which changes a commit's trailers accept, and what a review says of the rest."""

import math

import pytest

from pytest_numgold import results
from pytest_numgold.capture.value import ValueId
from pytest_numgold.moved import Cause, Example, Ground, Judgement, Place, Review, Verdict
from pytest_numgold.moves.blame import Blame, Findings
from pytest_numgold.moves.collect import Collector
from pytest_numgold.moves.trailers import Trailers, accept_changes
from pytest_numgold.report.markdown import markdown_report
from pytest_numgold.report.model import Report
from pytest_numgold.report.moves import move_lines


@pytest.mark.parametrize(
    ("message", "is_accepted"),
    [
        ("Fix\n\nChanges-results: pkg/a.py::Fit.step", True),
        ("Fix\r\n\r\nchanges-results:pkg/a.py::Fit.step \r\n", True),
        ("* Fix\n\n  Changes-results: `./pkg\\a.py::Fit.step`\n\n* Tidy up", True),
        ("Changes-results: b.py::f, pkg/a.py::Fit.step", True),
        ("Changes-results: pkg/*.py::*.step", True),
        ("Changes-results: pkg/a.py::Fit", True),
        ("Changes-results: pkg/a.py", True),
        ("Changes-results: pkg/a.py::Fit.ste", False),
        ("Changes-results: pkg/a.py::step", False),
        ("Changes-results: a.py::Fit.step", False),
        ("Changes-results:", False),
        ("Don't write Changes-results: pkg/a.py::Fit.step", False),
    ],
)
def test_a_trailer_as_people_write_it(message, is_accepted):
    assert Trailers.in_messages(message).accept("pkg/a.py::Fit.step") is is_accepted


def test_a_name_with_brackets_is_matched_as_it_is():
    assert Trailers(["a.py::TABLE[0]"]).accept("a.py::TABLE[0]")


EXAMPLE = Example(".x", (2,), 1.5, 2.5)
CHANGED = Judgement(Verdict.CHANGED, Ground.NOISE, ".x", 0.5, example=EXAMPLE)
ROUNDING = Judgement(Verdict.ROUNDING, Ground.LAST_BITS, move=1e-16)
UNCOMPARED = Judgement(Verdict.UNDECIDED, Ground.UNCOMPARED)
VALUE = ValueId(0, "f() at line 3")


def reviewed(blames, patterns, *, is_explained=True):
    """Each blame gives the judgement of some definitions. Those in capitals are new."""
    collector = Collector([results.TestRun(test="t.py::t[1]", nodeid="", width=None)])
    collector.add_judged(VALUE, Cause.CODE, CHANGED, is_reviewed=True)
    findings = Findings(unexplained=set() if is_explained else {VALUE})
    for names, found in blames.items():
        places = (
            Place(file="a.py", lines=(1, 1), definition=x, diff=(), is_addition=x.isupper())
            for x in names
        )
        findings.blames.append(Blame(tuple(places), {VALUE: found}))
    collector.add_findings(findings, "main", is_python=False)
    found = collector.result(Review(base="main", verdicts={Verdict.CHANGED: 1}))
    accept_changes(found, Trailers(patterns))
    return found


@pytest.mark.parametrize(
    ("blames", "patterns", "lacking"),
    [
        ({"f": CHANGED, "g": ROUNDING}, [], ["a.py::f"]),
        ({"f": CHANGED, "g": ROUNDING}, ["a.py::f"], []),
        ({"f": CHANGED, "g": CHANGED}, ["a.py::f"], ["a.py::g"]),
        ({"fgN": CHANGED}, ["a.py::f"], ["a.py::g"]),
        ({"fN": CHANGED}, ["a.py::f"], []),
        ({"N": CHANGED}, [], ["a.py::N"]),
        ({"f": CHANGED, "g": UNCOMPARED}, ["a.py::f"], ["a.py::g"]),
        ({"f": ROUNDING}, ["a.py::f"], ["t.py::t"]),
        ({}, ["t.py::t"], []),
    ],
)
def test_a_review_passes_once_every_change_is_accepted(blames, patterns, lacking):
    found = reviewed(blames, patterns)
    assert found.review.trailers == lacking
    assert found.review.has_failed(strict=True) is bool(lacking)
    pasted = [x for x in move_lines(found, strict=True) if x.startswith("Changes-results")]
    assert pasted == [f"Changes-results: {name}" for name in lacking]
    again = reviewed(blames, [*patterns, *lacking])
    assert not again.review.has_failed(strict=True) and again.moves[0].is_accepted


def test_an_accepted_edit_does_not_cover_the_rest_of_a_move():
    found = reviewed({"f": CHANGED}, ["a.py::f", "a.py::typo"], is_explained=False)
    assert found.edits[0].is_accepted and found.review.trailers == ["t.py::t"]
    assert "These trailers match no change: a.py::typo" in move_lines(found, strict=True)


def test_each_edit_is_shown_with_its_own_move_also_when_it_is_accepted():
    found = reviewed({"f": CHANGED, "g": ROUNDING}, ["a.py"])
    assert [(x.is_accepted, x.examples[0].verdict.value) for x in found.edits] == [
        (True, "changed"),
        (False, "rounding"),
    ]
    [move] = found.moves
    assert (move.index, move.old, move.new) == ((2,), 1.5, 2.5) and math.isfinite(move.move)
    lines = list(move_lines(found, strict=True))
    assert lines[2].startswith("changed, and accepted: a.py:1 in f, 1 value in 1 test")
    assert "  for example, .x[2] was 1.5 and is 2.5" in lines
    text = markdown_report(Report(title="Review", subtitle="", moved=found))
    assert "### Changed results\n\n- `f` in `a.py` (accepted). It moves 1 value" in text
    assert "### Results that differ only by rounding\n\n- `g` in `a.py`." in text
