"""`find_moves` on tests whose runs are scripted, and on mixes of a real branch."""

import itertools
from collections import Counter

import numpy as np
import pytest

from fake_runs import BASE, BranchRuns, FakeRuns
from pytest_numgold.capture.listings import Listings
from pytest_numgold.capture.names import OUTCOME
from pytest_numgold.capture.recorder import Recorder
from pytest_numgold.capture.value import Value, ValueId
from pytest_numgold.moved import Example
from pytest_numgold.moves.collect import Collector
from pytest_numgold.moves.find import Depth, find_moves
from pytest_numgold.moves.history import Kind, Move
from pytest_numgold.report.moves import move_lines
from pytest_numgold.rerun.runs import Run
from pytest_numgold.rerun.versions import WORKING_TREE
from pytest_numgold.runtime.rounding import can_direct_rounding
from pytest_numgold.store.files import Staging

pytestmark = pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround")

X = np.random.default_rng(0).random(20)


def scripted(new, old, value=lambda letter: X * ord(letter)):
    """Each letter is the value of one run, and the last stays. `-` is none, and `!` an error."""
    scripts = {WORKING_TREE: new, BASE: old}
    letters = {x: itertools.chain(y, itertools.repeat(y[-1])) for x, y in scripts.items()}

    def compute(version, test):
        letter = next(letters[version])
        assert letter != "!"
        return {} if letter == "-" else {"x": value(letter)}

    return FakeRuns(compute)


def kinds(found):
    return [(move.id.name, move.kind) for move in found.moves]


@pytest.mark.parametrize(
    ("old", "kind", "runs"),
    [
        ("x", None, 1),
        ("y", Kind.MOVED, 2),
        ("yx", None, 2),
        ("yz", Kind.MOVED, 3),
        ("yzw", Kind.VARIES, 3),
        ("yzx", Kind.VARIES, 3),
        ("!", Kind.ONE_SIDED, 2),
        ("!x", None, 2),
        ("!y", Kind.MOVED, 3),
        ("-", Kind.ONE_SIDED, 2),
    ],
)
def test_only_the_base_runs_again_for_the_bits(old, kind, runs):
    found = find_moves(fake := scripted("x", old), BASE, [0], Depth.BITS, {ValueId(0, "x")})
    assert kinds(found) == ([("x", kind)] if kind else [])
    assert [version for version, _ in fake.children] == [BASE] * runs
    assert found.compared == [0] and found.is_complete
    assert fake.rungs[0] == (2 if runs > 1 else 0)
    assert all(move.judgement is None for move in found.moves)


def test_a_value_that_is_not_asked_for_starts_no_run():
    found = find_moves(fake := scripted("x", "y"), BASE, [0], Depth.BITS, set())
    assert not found.moves and len(fake.children) == 1


@pytest.mark.parametrize(
    ("new", "old", "kind", "sides", "runs"),
    [
        ("x", "x", None, "", 1),
        ("x", "y", Kind.MOVED, "", 7),
        ("x", "yx", None, "", 5),
        ("x", "yzw", Kind.VARIES, "base", 5),
        ("abc", "def", Kind.VARIES, "here base", 5),
        ("abcdefghi", "y", Kind.STOPPED_REPEATING, "here", 17),
        ("abcdefghi", "yyyyyz", Kind.VARIES, "here base", 11),
        ("x", "zy", Kind.MOVED, "", 21),
        ("x", "zyyyyyx", Kind.VARIES, "base", 13),
        ("x", "-", Kind.ONE_SIDED, "", 3),
        ("-", "y", Kind.ONE_SIDED, "", 3),
    ],
)
def test_a_move_is_told_from_variation(new, old, kind, sides, runs):
    found = find_moves(fake := scripted(new, old), BASE, [0], Depth.VERDICTS)
    assert kinds(found) == ([("x", kind)] if kind else [])
    assert len(fake.children) == runs
    for move in found.moves:
        assert (move.varies_here, move.varies_at_base) == ("here" in sides, "base" in sides)
        assert (move.judgement is not None) == (kind is Kind.MOVED)


@pytest.mark.parametrize(
    "value",
    [
        lambda letter: ord(letter),
        lambda letter: np.nextafter(X, ord(letter) % 2 * 2) if letter != "y" else X,
    ],
    ids=["a clock's tick", "the last bits"],
)
def test_what_may_repeat_by_chance_has_not_lost_its_seed(value):
    found = find_moves(scripted("abc", "y", value), BASE, [0], Depth.VERDICTS)
    assert kinds(found) == [("x", Kind.VARIES)]


@pytest.mark.parametrize("start", [0.0, 3e4, 3e6, 1.8e9])
@pytest.mark.parametrize(("factor", "kind"), [(1, Kind.VARIES), (1 + 1e-7, Kind.MOVED)])
def test_a_clock_hides_no_move_and_is_none_wherever_it_starts(start, factor, kind):
    clock = itertools.count(start)

    def compute(version, test):
        return {"x": {"seconds": next(clock), "field": X * (factor if version is BASE else 1)}}

    assert kinds(find_moves(FakeRuns(compute), BASE, [0], Depth.VERDICTS)) == [("x", kind)]


def test_a_coin_that_a_probe_turns_over_is_tossed_again():
    runs = scripted("aaab", "bbbba", ord)
    assert kinds(find_moves(runs, BASE, [0], Depth.VERDICTS)) == [("x", Kind.VARIES)]


def test_a_call_that_varies_in_one_test_is_confirmed_in_the_others():
    counts = Counter()

    def compute(version, test):
        counts[version, test] += 1
        is_late = counts[version, test] > (3 if test else 1)
        return {"x": (version is BASE) + is_late * counts[version, test]}

    found = find_moves(FakeRuns(compute, 2), BASE, [0, 1], Depth.VERDICTS)
    assert kinds(found) == [("x", Kind.VARIES)] * 2


def test_the_parts_that_repeat_are_compared_and_new_attributes_are_not():
    class Result:
        def __init__(self, version, test):
            self.seconds, self.field = next(clock) / 7, X * (1 + test * (version is BASE))
            if version is not BASE:
                self.cache = X

    clock = itertools.count()
    runs = FakeRuns(lambda *where: {"x": Result(*where)}, 2)
    steady, moved = find_moves(runs, BASE, [0, 1], Depth.VERDICTS).moves
    assert (steady.kind, moved.kind) == (Kind.VARIES, Kind.MOVED)
    assert moved.left_out == {".seconds", ".cache"}
    assert (moved.judgement.verdict.value, moved.judgement.path) == ("changed", ".field")


def test_a_call_that_one_version_lacks_shifts_no_other_onto_a_wrong_partner():
    def compute(version, test):
        first, second = (1.5, 2.5) if version is WORKING_TREE else (2.5, None)
        return {"g": 1.5, "f": first} | ({"f, call 2": second} if second else {})

    found = find_moves(FakeRuns(compute), BASE, [0], Depth.VERDICTS)
    assert kinds(found) == [("f", Kind.ONE_SIDED), ("f, call 2", Kind.ONE_SIDED)]


@pytest.mark.parametrize("needed", [1, 2])
@pytest.mark.parametrize("how", ["raises", "differs"])
def test_a_test_gets_the_first_process_in_which_it_computes_what_it_did(needed, how):
    def compute(version, test):
        is_unfit = test == 0 and runs is not None and runs.rung < needed
        assert not (is_unfit and how == "raises")
        return {"x": X * (7 if is_unfit else 2 + (version is BASE))}

    runs = None
    runs = FakeRuns(compute, 2)
    found = find_moves(runs, BASE, [0, 1], Depth.VERDICTS)
    assert kinds(found) == [("x", Kind.MOVED)] * 2
    assert (runs.rungs[0], runs.rungs[1]) == (needed, 0)


@pytest.mark.parametrize("watches", [True, False])
def test_a_review_does_without_a_session_that_no_rerun_is_like(watches):
    runs = scripted("sx", "y")
    runs.watches = watches
    [move] = find_moves(runs, BASE, [0], Depth.VERDICTS).moves
    assert (move.kind, move.varies_here) == (Kind.MOVED, not watches)


TERMS = np.random.default_rng(0).random((500, 40), "f4")
WIDE = np.float32(10.0) ** np.arange(-20, 20, dtype="f4").clip(-12, 12)


def racing(old, new):
    """Return runs of a sum in any order, which each version then gives to a function."""
    orders = np.random.default_rng(0)

    def compute(version, test):
        return {"x": (old if version is BASE else new)(orders.permutation(TERMS).cumsum(0)[-1])}

    return FakeRuns(compute)


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (lambda x: x / 400, lambda x: x * np.float32(0.0025), None),
        (lambda x: x[0] / 400, lambda x: x[0] / 400, None),
        (lambda x: x / 400, lambda x: x / 400.1, "changed"),
        (lambda x: x[0] / 400, lambda x: x[0] / 401, "changed"),
        (lambda x: x, lambda x: x + (np.arange(40) == 7).astype("f4"), "changed"),
        (
            lambda x: x * WIDE,
            lambda x: x * WIDE * np.where(WIDE < 1e-9, 2, 1).astype("f4"),
            "changed",
        ),
        (lambda x: x, lambda x: x.astype("f8"), "changed"),
    ],
)
def test_a_value_whose_last_bits_vary_is_judged_against_that(old, new, verdict):
    [move] = find_moves(racing(old, new), BASE, [0], Depth.VERDICTS).moves
    assert (move.judgement and move.judgement.verdict.value) == verdict
    assert move.kind is (Kind.MOVED if verdict else Kind.VARIES) and not move.is_random


@pytest.mark.parametrize(("factor", "kind"), [(1, Kind.VARIES), (1.00005, Kind.MOVED)])
def test_so_it_is_for_the_bits(factor, kind):
    runs = racing(lambda x: x, lambda x: x * np.float32(factor))
    [move] = find_moves(runs, BASE, [0], Depth.BITS, {ValueId(0, "x")}).moves
    assert move.kind is kind and not move.is_random


@pytest.mark.parametrize(("new", "kind"), [("b", Kind.MOVED), ("ba", Kind.VARIES)])
def test_a_race_that_only_the_session_lost_is_not_blamed_on_the_code(new, kind):
    runs = scripted(new, "a", lambda letter: X * (1 + ord(letter) * 2.0**-50))
    [move] = find_moves(runs, BASE, [0], Depth.BITS, {ValueId(0, "x")}).moves
    assert move.kind is kind and not move.is_random


def test_a_duration_is_not_judged():
    clock = np.random.default_rng(0)
    runs = FakeRuns(lambda version, _: {"x": (1 + (version is BASE)) * clock.uniform(1, 1.01)})
    [move] = find_moves(runs, BASE, [0], Depth.VERDICTS).moves
    assert move.kind is Kind.VARIES and move.is_random


LIB = """import numpy as np
X = np.linspace(1, 2, 50)
RATE = 0.51

def angle():
    return X

def wave():
    x = np.sin(angle())
    x = x / 3 + x / 7
    y = x * RATE
    return y + 0.25

def ramp():
    return X / 3

def unused():
    return 1
"""
BUG = ("0.51", "0.52")
HARMLESS = ("x / 3 + x / 7", "x * (10 / 21)")
UNSTABLE = ("X / 3", "X / 3 + 1e6 - 1e6")
IDLE = ("return 1", "return 2")


def branch(project, *edits, tests=("wave()", "ramp()"), **options):
    new = LIB
    for old, text in edits:
        assert old in new
        new = new.replace(old, text)
    runs = BranchRuns(project, LIB, new, *tests, **options)
    return runs, find_moves(runs, runs.base, range(len(tests)), Depth.CAUSES)


def named(runs, found):
    collector = Collector(runs.tests)
    collector.add_findings(found.findings, "main", is_python=False)
    return collector.result(None)


@pytest.mark.parametrize(
    ("edits", "expected", "values"),
    [
        ([BUG, IDLE], ["0 changed RATE:3"], ["changed"]),
        (
            [BUG, HARMLESS, UNSTABLE, IDLE],
            ["0 changed RATE:3", "1 less accurate ramp:15", "2 rounding wave:10"],
            ["changed", "less accurate"],
        ),
        (
            [HARMLESS, ("0.25", "0.26")],
            ["0 changed wave:12", "1 rounding wave:10"],
            ["changed"],
        ),
        ([HARMLESS, ("y + 0.25", "0.25 + y")], ["0 rounding wave:10"], ["rounding"]),
        (
            [("return X\n", "return X * 7\n"), ("angle())", "angle() / 7)")],
            ["0 rounding angle:6", "0 rounding wave:9"],
            ["rounding"],
        ),
        (
            [("x * RATE", "x * (RATE * 7.3)"), ("y + 0.25", "y / 7.3 + 0.25")],
            ["0 rounding wave:11", "0 rounding wave:12"],
            ["rounding"],
        ),
        (
            [
                ("X / 3", "third(X)"),
                ("def unused", "def third(x):\n    return x / 3.1\ndef unused"),
            ],
            ["0 changed ramp:15", "0 changed third:17"],
            ["changed"],
        ),
    ],
    ids=["one", "three", "hunks", "idle hunk", "units", "units in hunks", "a new helper"],
)
def test_each_edit_is_named_with_its_own_verdict(project, edits, expected, values):
    runs, found = branch(project, *edits)
    result = named(runs, found)
    places = [f"{x.group} {x.verdict.value} {x.definition}:{x.lines[0]}" for x in result.edits]
    assert places == expected and not result.notes
    assert [move.judgement.verdict.value for move in found.moves] == values


def test_one_edit_takes_eight_children_and_none_that_never_runs_is_tried(project):
    runs, _ = branch(project, BUG)
    assert len(runs.children) == 8
    runs, _ = branch(project, BUG, IDLE)
    assert "trying 1 edit on t0.py::t" in runs.said


def test_the_edits_that_one_test_finds_are_not_searched_for_again(project):
    runs, found = branch(project, BUG, tests=["wave()", "wave() * 3"])
    assert sum(line.startswith("trying") for line in runs.said) == 1
    [edit] = named(runs, found).edits
    assert (edit.tests, sum(edit.values.values())) == (["t0.py::t", "t1.py::t"], 2)


def test_new_files_that_only_share_a_word_with_an_edit_are_not_blamed(project):
    runs = BranchRuns(project, LIB, LIB.replace("x * RATE", "x * RATE * 2"), "wave()")
    project.file("docs/wave.rst", "wave, angle").file("docs/angle.py", "print(1)")
    runs.find_edits()
    result = named(runs, find_moves(runs, runs.base, [0], Depth.CAUSES))
    assert len(runs.base.diff.edits) == 3 and [x.file for x in result.edits] == ["lib.py"]


@pytest.mark.parametrize("is_chance", [False, True])
def test_a_move_that_no_edit_explains_is_confirmed_and_said_to_be_so(project, is_chance):
    runs = BranchRuns(project, LIB, LIB.replace(*IDLE), "wave()")
    counter = itertools.count()

    def compute(version, test):
        is_late = is_chance and any(line.startswith("trying") for line in runs.said)
        return {"x": X * (1 + (version is WORKING_TREE) + is_late * next(counter))}

    runs.compute = compute
    runs.start_session()
    found = find_moves(runs, runs.base, [0], Depth.CAUSES)
    result = named(runs, found)
    assert not result.edits
    assert kinds(found) == [("x", Kind.VARIES if is_chance else Kind.MOVED)]
    assert ["No mix of the edits" in note for note in result.notes] == [True][is_chance:]


@pytest.mark.parametrize(
    ("most_runs", "verdicts", "edits"),
    [
        (1, [], []),
        (3, ["undecided"], []),
        (7, ["changed"], []),
        (11, ["changed"], ["undecided"] * 2),
    ],
)
def test_out_of_time_it_gives_what_it_knows(project, most_runs, verdicts, edits):
    runs, found = branch(project, BUG, HARMLESS, tests=["wave()"], most_runs=most_runs)
    assert not found.is_complete and found.compared == [0][: len(verdicts)]
    assert [move.judgement.verdict.value for move in found.moves] == verdicts
    assert [edit.verdict.value for edit in named(runs, found).edits] == edits


def test_an_edit_that_two_searches_name_is_listed_once(project):
    runs, found = branch(project, BUG, UNSTABLE)
    collector = Collector(runs.tests)
    for _ in range(2):
        collector.add_findings(found.findings, "main", is_python=False)
    result = collector.result(None)
    assert [(x.group, x.definition) for x in result.edits] == [(0, "RATE"), (1, "ramp")]
    lines = list(move_lines(result, strict=True))
    assert lines[0].startswith("changed: lib.py:3 in RATE, 1 value in 1 test, by up to")
    assert lines[1:4] == ["  not committed", "  - RATE = 0.51", "  + RATE = 0.52"]


def test_a_base_that_stops_only_now_and_then_gets_another_process():
    runs = scripted("x", "y!y")
    found = find_moves(runs, BASE, [0], Depth.VERDICTS)
    assert runs.rungs[0] == 1 and kinds(found) == [("x", Kind.MOVED)]


@pytest.mark.parametrize(("steady", "kind"), [(2, Kind.MOVED), (1, Kind.VARIES)])
def test_the_elements_that_repeat_are_compared_unless_they_are_very_few(steady, kind):
    clock = itertools.count()

    def compute(version, test):
        ticks = np.full(150 - steady, next(clock) / 7)
        return {"x": np.r_[ticks, [1.5 if version is BASE else 2.5] * steady]}

    [move] = find_moves(FakeRuns(compute), BASE, [0], Depth.VERDICTS).moves
    assert move.kind is kind
    if kind is Kind.MOVED:
        assert move.judgement.example == Example("", (148,), 1.5, 2.5)


def test_a_move_that_a_test_sees_twice_counts_once_and_only_a_loss_of_numbers_counts():
    def compute(version, test):
        x, is_old = X * (1 + (version is BASE)), version is BASE
        lost, gained = (1.5, None) if is_old else (None, 1.5)
        return {"x": x, "again": [x, 1.5], "more": [x, x[0]], "lost": lost, "gained": gained}

    found = find_moves(FakeRuns(compute), BASE, [0], Depth.VERDICTS)
    assert [x.kind.name for x in found.moves] == ["MOVED", "ECHO", "MOVED", "MOVED", "ONE_SIDED"]
    assert found.moves[3].judgement.example == Example("", None, "1.5", "missing")


@pytest.mark.parametrize(
    ("old", "new", "has_moved", "counts"),
    [
        ("passed", "skipped", True, True),
        ("passed", "raised an error", False, True),
        ("failed", "passed", False, True),
        ("failed", "passed", True, False),
        ("skipped", "passed", False, False),
        ("raised an error", "passed", False, False),
    ],
)
def test_the_outcome_counts_unless_the_test_needs_new_code(old, new, has_moved, counts):
    def compute(version, test):
        is_old = version is BASE
        return {"x": 1.5 + (has_moved and is_old), OUTCOME: old if is_old else new}

    found = find_moves(FakeRuns(compute), BASE, [0], Depth.VERDICTS)
    examples = [x.judgement.example for x in found.moves if x.id.name == OUTCOME]
    assert examples == [Example("", None, old, new)] * counts


def test_what_moved_is_said_before_any_probe_and_kept_after_an_interrupt():
    def compute(version, test):
        if runs and any(line.startswith("judging") for line in runs.said):
            raise KeyboardInterrupt
        return {"x": np.array([1.0, 1.5 if version is BASE else 2.5])}

    runs = None
    runs = FakeRuns(compute)
    found = find_moves(runs, BASE, [0], Depth.CAUSES)
    assert runs.said[1:3] == ["1 value moved in 1 test:", "   'x': [1] was 1.5 and is 2.5"]
    assert found.was_interrupted and not found.is_complete and kinds(found) == [("x", Kind.MOVED)]


@pytest.mark.parametrize(
    ("count", "seconds", "is_listed"), [(2, 1, False), (20, 0, True), (2, 5, True)]
)
def test_many_moves_are_said_before_they_are_confirmed(count, seconds, is_listed):
    clock = itertools.count(1)

    def compute(version, test):
        return {"x": X * (next(clock) if test == 0 else 2 if version is BASE else 3)}

    runs = FakeRuns(compute, count)
    for test in runs.tests:
        test.seconds = seconds
    find_moves(runs, BASE, range(count), Depth.VERDICTS)
    again = runs.said.index(f"comparing {count} tests again")
    first = [f"{count} values moved in {count} tests, unless some only vary from run to run:"]
    assert runs.said[:again][:1] == first * is_listed
    assert any(line.startswith(f"{count - 1} value") for line in runs.said[again:])


@pytest.mark.parametrize(
    ("old", "new", "example"), [(1.5, 2.5, Example("", (), 1.5, 2.5)), (X, 2 * X, None)]
)
def test_a_first_look_knows_only_single_numbers(tmp_path, old, new, example):
    listings = Listings(Staging(tmp_path))

    def run_of(value):
        recorder = Recorder(listings)
        recorder.add("x", value)
        return Run(lambda: {"x": Value(recorder.finish()["x"], listings.array)})

    move = Move(ValueId(0, "x"), Kind.MOVED, run_of(old), run_of(new))
    assert move.example(has_arrays=False) == example


def test_the_example_is_from_the_range_of_sizes_that_decided_the_verdict():
    def compute(version, test):
        return {"x": np.array([1e9, 2e-9] if version is BASE else [np.nextafter(1e9, 0), 1e-9])}

    [move] = find_moves(FakeRuns(compute), BASE, [0], Depth.VERDICTS).moves
    assert move.judgement.example == Example("", (1,), 2e-9, 1e-9)


@pytest.mark.parametrize(
    ("session", "look", "is_after_variation", "rung"),
    [(7, 8, False, 2), (7, 7, False, 0), (7, 8, True, 0)],
)
def test_only_a_value_that_the_reruns_fail_to_compare_needs_another_process(
    session, look, is_after_variation, rung
):
    clock, firsts = itertools.count(), {WORKING_TREE: session, BASE: look}

    def compute(version, test):
        values = [("x", X * firsts.pop(version, 1)), ("seconds", next(clock) / 7)]
        return values[::-1] if is_after_variation else values

    find_moves(runs := FakeRuns(compute), BASE, [0], Depth.VERDICTS)
    assert runs.rungs[0] == rung


def test_equal_moves_from_two_edits_are_both_named(project):
    old = "def f():\n    return 2\ndef g():\n    return 2\n"
    runs = BranchRuns(project, old, old.replace("2", "3"), "f(), g()")
    pair = runs.compute
    runs.compute = lambda *where: dict(zip("fgF", pair(*where)["x"] * 2, strict=False))
    runs.start_session()
    found = find_moves(runs, runs.base, [0], Depth.CAUSES)
    assert kinds(found) == [("f", Kind.MOVED), ("g", Kind.MOVED), ("F", Kind.ECHO)]
    assert [(x.definition, sum(x.values.values())) for x in named(runs, found).edits] == [
        ("f", 1),
        ("g", 1),
    ]


@pytest.mark.parametrize("make", [lambda x: np.timedelta64(x, "s"), lambda x: x * 10**5000])
def test_a_time_and_a_huge_integer_are_shown_as_text(make):
    runs = FakeRuns(lambda version, _: {"x": make(1 + (version is BASE))})
    [move] = find_moves(runs, BASE, [0], Depth.VERDICTS).moves
    assert (move.judgement.example.old[0], move.judgement.example.new[0]) == ("2", "1")
