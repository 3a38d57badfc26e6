"""`find_moves` is the one way to compare the session's values with those of a base.

1. A first look runs all the tests on the base. Most have the same bits, and need nothing more.
2. The other tests run again on both versions, until what moved is told from what only varies.
3. Probes give each moved value its verdict.
4. Mixes of the two versions name the edits that moved it.
"""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto

from pytest_numgold.capture.value import ValueId
from pytest_numgold.moved import Ground, Judgement, Verdict
from pytest_numgold.moves.blame import Findings
from pytest_numgold.moves.definitions import Evidence
from pytest_numgold.moves.edits import EditSearch
from pytest_numgold.moves.history import History, Kind, Move, echoes
from pytest_numgold.moves.lines import blame_lines
from pytest_numgold.moves.verdicts import UNJUDGED, judge_all, question_on
from pytest_numgold.noise.probes import Probe, Trial
from pytest_numgold.noise.verdict import worst
from pytest_numgold.report import words
from pytest_numgold.report.review import early_lines
from pytest_numgold.rerun.runs import OutOfTimeError, Request, Run, Runs
from pytest_numgold.rerun.versions import WORKING_TREE, Base, Commit, Report
from pytest_numgold.versions.interpreter import Interpreter

# A value that is drawn at random may repeat by chance. A coin then passes for a move only if so
# many runs of each version agree, which happens once in 30,000 tests.
_CONFIRMED_RUNS = 8
# To run fewer and shorter tests again takes a few seconds, so a first list would only be noise.
_MANY_TESTS = 20
_LONG_SECONDS = 10
_ERRATIC = (
    Ground.FLIPPED,
    Ground.UNSTEADY_FORM,
    Ground.SATURATED,
    Ground.TOO_NEAR,
    Ground.NO_PROBE,
)


class Depth(IntEnum):
    """This says how far a comparison goes."""

    BITS = auto()  # which values moved. The working tree runs again only to rule out a race
    VERDICTS = auto()  # and whether that is rounding
    CAUSES = auto()  # and which edits or lines did it


@dataclass
class Moves:
    """This is what a comparison found. A value that isn't among `moves` has the same bits."""

    compared: list[int] = field(default_factory=list)  # all the tests, unless time ran out
    moves: list[Move] = field(default_factory=list)
    histories: dict[int, History] = field(default_factory=dict)  # of the tests that differed
    findings: Findings = field(default_factory=Findings)
    evidence: Evidence | None = None  # on the edits, in a review against a commit
    is_complete: bool = True  # it didn't run out of time, and wasn't interrupted
    was_interrupted: bool = False


def find_moves(
    runs: Runs,
    base: Base,
    tests: Sequence[int],
    depth: Depth,
    only: Container[ValueId] | None = None,
) -> Moves:
    """Compare the values of some tests, or `only` some of those, with a base's."""
    search = _Comparison(runs, base, depth, only)
    try:
        search.run(tests)
    except OutOfTimeError:
        search.found.is_complete = False
    except KeyboardInterrupt:
        if not runs.watches:
            raise
        search.found.is_complete = False
        search.found.was_interrupted = True
    search.conclude()
    return search.found


class _Comparison:
    """This holds one call's state, so that what is known outlasts the deadline."""

    def __init__(
        self, runs: Runs, base: Base, depth: Depth, only: Container[ValueId] | None
    ) -> None:
        self.runs = runs
        self.base = base
        self.depth = depth
        self.only = only
        self.found = Moves()
        self._moves: dict[int, list[Move]] = {}  # by test
        self._said: set[ValueId] = set()

    def run(self, tests: Sequence[int]) -> None:
        first_looks = self.runs.first_look(self.base, tests)
        differing = [test for test, run in first_looks.items() if self._differs(test, run)]
        self.found.compared = sorted(set(tests) - set(differing))
        if differing and self.runs.watches:
            self._say_what_differs({test: first_looks[test] for test in differing})
            self.runs.say(f"comparing {words.count(len(differing), 'test')} again")
        if self.depth is Depth.BITS:
            # With no rerun of the working tree, nothing would show that a process is unfit.
            self.runs.escalate_fully(differing)
        while differing:
            both = self.depth > Depth.BITS
            differing = self._look_closer(
                [
                    History(x, self.runs.session(x), first_looks[x], reruns_both=both)
                    for x in differing
                ]
            )
            self._say_what_moved(doubtful=self._beside_variation())
        if self.depth is Depth.BITS:
            self._rule_out_variation()
            return
        self._confirm(self._beside_variation())
        self._say_what_moved()
        self._judge()
        # A probe that gives a third result may only have drawn other random numbers.
        self._confirm(x for x in self._moved() if x.judgement and x.judgement.ground in _ERRATIC)
        self._judge()
        if self.depth is Depth.CAUSES:
            self._find_causes()

    def conclude(self) -> None:
        """Give each move the worst of its verdicts, and forget those that proved to be chance."""
        findings = self.found.findings
        blames: dict[ValueId, dict[int, Judgement]] = {}
        for number, blame in enumerate(findings.blames):
            for value, judgement in blame.judgements.items():
                blames.setdefault(value, {})[number] = judgement

        def causes(move: Move) -> object:
            verdicts = frozenset((x, y.verdict) for x, y in blames.get(move.id, {}).items())
            whole = move.judgement and move.judgement.verdict
            return whole, verdicts, move.id in findings.unexplained

        repeated = echoes(self._moved(), causes)
        findings.keep_only({move.id for move in self._seeming() if move not in repeated})
        for move in (move for test in sorted(self._moves) for move in self._moves[test]):
            if move in repeated:
                move = replace(move, kind=Kind.ECHO, judgement=None)
            elif move.kind is Kind.MOVED and self.depth > Depth.BITS:
                judgements = list(blames.get(move.id, {}).values())
                whole = move.judgement or UNJUDGED
                # Each edit alone may be clear, although together their noise is too much.
                is_clearer = judgements and move.id not in findings.unexplained
                if not (is_clearer and whole.verdict is Verdict.UNDECIDED):
                    judgements.append(whole)
                move = replace(move, judgement=worst(judgements))
            self.found.moves.append(move)

    def _differs(self, test: int, first_look: Run) -> bool:
        session = self.runs.session(test)
        if self.only is None:
            return not session.has_bits_of(first_look) or first_look.has_stopped(session)
        wanted = {x: y for x, y in session.values.items() if ValueId(test, x) in self.only}
        theirs = first_look.values
        return any(x not in theirs or y.differing_parts(theirs[x]) for x, y in wanted.items())

    def _look_closer(self, histories: list[History]) -> list[int]:
        """Find the moves of these tests, and return those that need a more faithful process."""
        self._repeat(histories)
        again = [history for history in histories if not history.has_repeated]
        if self.depth is Depth.BITS:
            again = [x for x in again if not all(map(_is_settled, self._moves_in(x)))]
        self._repeat(again)
        unfit = [history for history in histories if history.needs_other_process]
        # The other tests of such a file may have repeated by chance.
        files = {self.runs.tests[history.test].file for history in unfit}
        escalated = self.runs.escalate(
            x.test for x in histories if self.runs.tests[x.test].file in files
        )
        for history in unfit:
            history.trusts_session = not self.runs.watches
        waiting = set(escalated)
        for history in histories:
            if history.test not in waiting:
                self.found.compared.append(history.test)
                self.found.histories[history.test] = history
                self._moves[history.test] = self._moves_in(history)
        return escalated

    def _repeat(self, histories: Sequence[History]) -> None:
        """Add a run of each version to the histories."""
        wanted = []
        for history in histories:
            wanted.append((history.olds, Request(self.base, history.test, _next(history.olds))))
            if history.reruns_both:
                request = Request(WORKING_TREE, history.test, _next(history.news))
                wanted.append((history.news, request))
            elif not history.news:
                history.news.append(history.session)
        results = self.runs.run(request for _, request in wanted)
        for runs, request in wanted:
            runs.append(results[request])

    def _rule_out_variation(self) -> None:
        """Run the working tree too, before its code is blamed for what a race may have done."""
        if isinstance(self.base, Report):
            return
        slight = [x for x in self._moved() if x.could_be_variation]
        histories = [self.found.histories[test] for test in sorted({x.id.test for x in slight})]
        reruns = self.runs.run(Request(WORKING_TREE, history.test) for history in histories)
        for history, rerun in zip(histories, reruns.values(), strict=True):
            if rerun.values.keys() >= history.session.values.keys():
                history.news, history.reruns_both = [rerun], True
                self._moves[history.test] = self._moves_in(history)
        suspects = {history.test for history in histories if self._may_race(history)}
        self._confirm(move for move in self._seeming() if move.id.test in suspects)

    def _may_race(self, history: History) -> bool:
        may_vary = any(value.may_vary for value in history.session.values.values())
        return may_vary or history.has_varied or self.runs.tests[history.test].has_gpu

    def _moves_in(self, history: History) -> list[Move]:
        return [move for move in history.moves() if self.only is None or move.id in self.only]

    def _moved(self) -> list[Move]:
        return [x for moves in self._moves.values() for x in moves if x.kind is Kind.MOVED]

    def _seeming(self) -> list[Move]:
        """Return the moves that would count against the code, unless more runs refute them."""
        kinds = (Kind.MOVED, Kind.STOPPED_REPEATING)
        return [x for moves in self._moves.values() for x in moves if x.kind in kinds]

    def _beside_variation(self) -> list[Move]:
        """Return the moves of tests that vary, or of a call that varies in another test."""
        moves = [move for own in self._moves.values() for move in own]
        names = {move.id.name for move in moves if move.is_unsteady}
        tests = {test for test, history in self.found.histories.items() if history.has_varied}
        return [x for x in self._seeming() if x.id.name in names or x.id.test in tests]

    def _confirm(self, doubtful: Iterable[Move]) -> None:
        """Run both versions again, for as long as these values seem to have moved."""
        ids = {move.id for move in doubtful}
        while True:
            tests = sorted({move.id.test for move in self._seeming() if move.id in ids})
            histories = [self.found.histories[test] for test in tests]
            histories = [history for history in histories if len(history.olds) < _CONFIRMED_RUNS]
            if not histories:
                return
            self._repeat(histories)
            for history in histories:
                # A verdict stands as long as the same parts are compared.
                known = {x.compared: x for x in self._moves[history.test]}
                moves = self._moves_in(history)
                self._moves[history.test] = [known.get(x.compared, x) for x in moves]

    def _judge(self) -> None:
        open_moves = [move for move in self._moved() if move.judgement is None]
        if not open_moves:
            return
        # A test sees most arrays several times, and one verdict holds for them all.
        alike: dict[object, list[Move]] = {}
        for move in open_moves:
            alike.setdefault(move.twin_key, []).append(move)
        self.runs.say(f"judging {words.count(len(alike), 'value')}")
        questions = [question_on(first, self.base, WORKING_TREE) for first, *_ in alike.values()]
        found = zip(alike.values(), judge_all(self.runs, questions), strict=True)
        judged = {x.id: replace(x, judgement=y) for moves, y in found for x in moves}
        for test, moves in self._moves.items():
            self._moves[test] = [judged.get(move.id, move) for move in moves]

    def _say_what_differs(self, first_looks: Mapping[int, Run]) -> None:
        """Show what a review's first look has found, if it will take a while to confirm that."""
        seconds = sum(self.runs.tests[test].seconds for test in first_looks)
        if len(first_looks) < _MANY_TESTS and seconds < _LONG_SECONDS:
            return
        moves: list[Move] = []
        for test, old in first_looks.items():
            new = self.runs.session(test)
            history = History(test, new, old, news=[new], olds=[old])
            moves += (move for move in history.moves() if move.kind is Kind.MOVED)
        repeated = echoes(moves)
        self._say_moves([move for move in moves if move not in repeated], is_confirmed=False)

    def _say_what_moved(self, doubtful: Collection[Move] = ()) -> None:
        """Show a review's new moves, since their verdicts take long."""
        if not self.runs.watches:
            return
        skipped = self._said | {move.id for move in (*doubtful, *echoes(self._moved()))}
        moved = [move for move in self._moved() if move.id not in skipped]
        self._said |= {move.id for move in moved}
        self._say_moves(moved, is_confirmed=True)

    def _say_moves(self, moves: Sequence[Move], *, is_confirmed: bool) -> None:
        """Count some moves, and show the first of each test."""
        firsts = {move.id.test: move for move in reversed(moves)}
        examples = (
            (self.runs.tests[test].nodeid, move.id.name, move.example(has_arrays=is_confirmed))
            for test, move in sorted(firsts.items())
        )
        for line in early_lines(len(moves), len(firsts), examples, is_confirmed=is_confirmed):
            self.runs.say(line)

    def _find_causes(self) -> None:
        moved, findings = self._moved(), self.found.findings
        if isinstance(self.base, Interpreter) and moved:
            blame_lines(self.runs, self.base, moved, findings)
        if not isinstance(self.base, Commit):
            return
        if self.runs.watches:
            self.found.evidence = Evidence(self.runs, self.base)
        search = EditSearch(self.runs, self.base, self.found.evidence, findings)
        if moved:
            self._confirm(search.run(moved))
            self._judge()
        search.blame_variation([x for x in self._seeming() if x.kind is Kind.STOPPED_REPEATING])


def _next(runs: Sequence[Run]) -> Trial:
    return Trial(Probe.REPEAT, len(runs)) if runs else Trial()


def _is_settled(move: Move) -> bool:
    """Tell a value that agrees with the base within its variation, as more runs would confirm."""
    return move.kind is Kind.VARIES and not move.is_random
