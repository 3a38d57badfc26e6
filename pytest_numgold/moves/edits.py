"""This search names the edits that move some values, and gives each its own verdict."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import combinations

from pytest_numgold.capture.value import ValueId
from pytest_numgold.edits.diff import Diff, are_linked, changed_lines, diff_lines
from pytest_numgold.edits.search import Culprit, Edits, MixOutcome, MixSearch
from pytest_numgold.edits.source import Edit
from pytest_numgold.edits.statements import is_prose
from pytest_numgold.moved import Judgement, Place, Verdict
from pytest_numgold.moves.blame import Blame, Findings
from pytest_numgold.moves.definitions import Evidence
from pytest_numgold.moves.history import Move
from pytest_numgold.moves.verdicts import STOPPED_REPEATING, UNJUDGED, judge_all, question_on
from pytest_numgold.noise.probes import Probe, Trial
from pytest_numgold.noise.verdict import worst
from pytest_numgold.report import words
from pytest_numgold.rerun.protocol import Status
from pytest_numgold.rerun.runs import Request, Run, Runs
from pytest_numgold.rerun.versions import WORKING_TREE, Commit, Mix, Version

# Each pair of edits that may undo each other costs several runs, so no more are tried.
_MOST_PAIRS = 20
# Finding the hunks of a definition costs as many, and few readers get past the first screen.
_MOST_NARROWED = 10
_TWICE = (Trial(), Trial(Probe.REPEAT, 1))

# This gives the verdict on each value that a culprit moves.
Judgements = dict[Move, Judgement]


class EditSearch:
    """This searches the edits since a commit for those that make the moves."""

    def __init__(
        self, runs: Runs, base: Commit, evidence: Evidence | None, findings: Findings
    ) -> None:
        self._runs = runs
        self._base = base
        self._diff = base.diff
        self._evidence = evidence
        self._findings = findings
        self._judged: dict[Culprit, Judgements] = {}
        self._doubtful: set[Move] = set()

    def run(self, moves: Sequence[Move]) -> set[Move]:
        """Fill the findings, and return the moves that the edits which ran don't account for.

        If it runs out of time, the findings have what is known by then.
        """
        evident: dict[Culprit, Judgements] = {}
        try:
            evident = self._evident(moves)
            named = {move for judgements in evident.values() for move in judgements}
            if rest := [move for move in moves if move not in named]:
                self._find_culprits(rest)
                self._runs.say(f"judging {words.count(len(self._judged), 'edit')}")
                self._judged = self._joined(self._judge(list(self._judged), rest))
            self._judged = _merged(self._judged, evident)
            evident = {}
            self._narrow()
        finally:
            judged = _merged(self._judged, evident)
            self._findings.blames += [self._blame(x, _by_id(y)) for x, y in judged.items()]
        named = {move for judgements in self._judged.values() for move in judgements}
        self._findings.unexplained |= {move.id for move in moves if move not in named}
        return self._doubtful | {x for x in moves if x.id in self._findings.unexplained}

    def blame_variation(self, moves: Sequence[Move]) -> None:
        """Name each suspect that makes a value vary from run to run, when it is applied alone."""
        if self._evidence:
            self._evidence.gather(move.id.test for move in moves)
        pairs = {
            (edit, move.id): [
                Request(Mix(self._base, frozenset([edit])), move.id.test, x) for x in _TWICE
            ]
            for move in moves
            for edit in self._suspects(move.id.test) or ()
        }
        runs = self._runs.run(request for pair in pairs.values() for request in pair)
        varying: dict[Edit, dict[ValueId, Judgement]] = {}
        for (edit, value), pair in pairs.items():
            first, second = (runs[request].values.get(value.name) for request in pair)
            if first and second and first.differing_parts(second):
                varying.setdefault(edit, {})[value] = STOPPED_REPEATING
        self._findings.blames += [
            self._blame(Culprit(frozenset([x])), y) for x, y in varying.items()
        ]

    def _evident(self, moves: Sequence[Move]) -> dict[Culprit, Judgements]:
        """Return the moves that need no search, since only one edit's own results moved."""
        if not self._evidence or all(len(self._called(x)) <= 1 for x in _by_test(moves).values()):
            return {}
        self._evidence.gather(move.id.test for move in moves)
        alone = {}
        for test in _by_test(moves):
            if len(suspects := self._evidence.suspects(test) or ()) == 1:
                alone[test] = Request(Mix(self._base, frozenset(suspects)), test)
        mixed = self._runs.run(alone.values())
        evident: dict[Culprit, Judgements] = {}
        for test, own in _by_test(x for x in moves if x.id.test in alone).items():
            # One run shows that the edit gives all of the move, unless it can't run alone.
            if all(move.is_same_in(move.new, mixed[alone[test]]) is not False for move in own):
                culprit = Culprit(frozenset(self._evidence.suspects(test) or ()))
                evident.setdefault(culprit, {}).update({x: x.judgement or UNJUDGED for x in own})
        return evident

    def _find_culprits(self, moves: list[Move]) -> None:
        while moves:
            # The cheapest test finds edits, which may then account for the others too.
            test = min((x.id.test for x in moves), key=lambda x: self._runs.tests[x].seconds)
            own = [move for move in moves if move.id.test == test]
            edits, before = self._candidates(own)
            name = self._runs.tests[test].test
            self._runs.say(f"trying {words.count(len(edits), 'edit')} on {name}")
            search = MixSearch(self._diff, partial(self._compare, own))
            try:
                search.run(edits, before)
            finally:
                self._judged |= {x: dict.fromkeys(own, UNJUDGED) for x in search.culprits}
            self._findings.unexplained |= {x.id for x in self._unlike_now(search.culprits, own)}
            moves = self._unaccounted([move for move in moves if move.id.test != test])

    def _unaccounted(self, moves: list[Move]) -> list[Move]:
        """Return the moves that the culprits so far don't give exactly."""
        known = frozenset[Edit]().union(*(culprit.after for culprit in self._judged))
        # A test with only other suspects needs no run to tell. Those that call a culprit are
        # suspects too, so one run spares a search in each of their tests.
        hopeful = [x for x in moves if not known.isdisjoint(self._suspects(x.id.test) or known)]
        explained = set(hopeful) - set(self._unlike_now(self._judged, hopeful))
        return [move for move in moves if move not in explained]

    def _suspects(self, test: int) -> list[Edit] | None:
        return self._evidence.suspects(test) if self._evidence else None

    def _called(self, moves: list[Move]) -> list[Edit]:
        """Return the edits without the functions that the moves' one test doesn't call."""
        result = moves[0].new.result
        functions = result.watched.functions if result and result.watched else ()
        return self._diff.without_uncalled(functions)

    def _candidates(self, moves: list[Move]) -> tuple[list[Edit], Edits]:
        """Return the fewest edits that are known to give the moves, and those that they need."""
        if suspects := self._suspects(moves[0].id.test):
            if not self._unlike_now([Culprit(frozenset(suspects))], moves):
                return suspects, frozenset()
            # They may need any of the others, which then have to move nothing by themselves.
            others = frozenset(self._diff.edits) - {*suspects, *self._diff.needs(suspects)}
            if self._compare(moves, frozenset(), [others]) == [MixOutcome.SAME]:
                return suspects, others
        likely = self._called(moves)
        if not self._unlike_now([Culprit(frozenset(likely))], moves):
            return likely, frozenset()
        # Another process or a compiler may run them, or else the move is only chance.
        self._doubtful.update(moves)
        return self._diff.edits, frozenset()

    def _plain_runs(self, mixes: Sequence[Edits], moves: Iterable[Move]) -> list[dict[int, Run]]:
        """Return the runs of the moves' tests on each mix."""
        tests = sorted({move.id.test for move in moves})
        versions = [Mix(self._base, edits) for edits in mixes]
        runs = self._runs.run(Request(version, test) for version in versions for test in tests)
        return [{test: runs[Request(version, test)] for test in tests} for version in versions]

    def _unlike_now(self, culprits: Iterable[Culprit], moves: list[Move]) -> list[Move]:
        """Return the moves that all these culprits together don't give exactly."""
        together = frozenset[Edit]().union(*(culprit.after for culprit in culprits))
        [mixed] = self._plain_runs([together], moves)
        return [move for move in moves if not move.is_same_in(move.new, mixed[move.id.test])]

    def _compare(
        self, moves: list[Move], before: Edits, mixes: Sequence[Edits]
    ) -> list[MixOutcome]:
        first, *others = self._plain_runs([before, *mixes], moves)
        outcomes = []
        for runs in others:
            same = [x.is_same_in(first[x.id.test], runs[x.id.test]) for x in moves]
            if None in same:
                self._note_trouble(runs[moves[same.index(None)].id.test])
                outcomes.append(MixOutcome.BROKEN)
            else:
                outcomes.append(MixOutcome.SAME if all(same) else MixOutcome.MOVED)
        return outcomes

    def _note_trouble(self, run: Run) -> None:
        if run.status in (Status.CRASHED, Status.TIMED_OUT):
            self._findings.troubles.setdefault(run.status, run.details.partition("\n")[0])

    def _judge(
        self, culprits: Sequence[Culprit], moves: Sequence[Move]
    ) -> dict[Culprit, Judgements]:
        requests = {
            (culprit, move): [Request(Mix(self._base, x), move.id.test) for x in culprit.mixes]
            for culprit in culprits
            for move in moves
            if self._may_move(culprit, move)
        }
        runs = self._runs.run(request for pair in requests.values() for request in pair)
        judged: dict[Culprit, Judgements] = {culprit: {} for culprit in culprits}
        questions = {}
        for (culprit, move), pair in requests.items():
            old, new = (runs[request] for request in pair)
            if move.is_same_in(old, new) is not False:
                continue
            is_whole_move = move.is_same_in(old, move.old) and move.is_same_in(new, move.new)
            if is_whole_move and move.judgement and move.judgement.verdict is not Verdict.UNDECIDED:
                judged[culprit][move] = move.judgement
            else:
                after = self._version(culprit.after, move, new)
                questions[culprit, move] = question_on(move, pair[0].version, after)
        answers = judge_all(self._runs, list(questions.values()))
        for (culprit, move), found in zip(questions, answers, strict=True):
            judged[culprit][move] = found
        return judged

    def _may_move(self, culprit: Culprit, move: Move) -> bool:
        """Spare a run where a test doesn't execute a culprit, unless it was found in that test."""
        if not self._evidence or move in self._judged.get(culprit, ()):
            return True
        return any(self._evidence.may_bear_on(edit, move.id.test) for edit in culprit.edits)

    def _version(self, edits: Edits, move: Move, run: Run) -> Version:
        """Return a mix. With every edit it is the working tree, whose probes have run already."""
        is_whole = {*edits, *self._diff.needs(edits)}.issuperset(self._diff.edits)
        if is_whole and move.is_same_in(run, move.new):
            return WORKING_TREE
        return Mix(self._base, edits)

    def _joined(self, judged: dict[Culprit, Judgements]) -> dict[Culprit, Judgements]:
        """Join edits that each change a result, but undo each other, as a change of units does."""
        judged = {culprit: own for culprit, own in judged.items() if own}
        changed = [x for x in judged if _verdict(judged[x]) is Verdict.CHANGED]
        groups: list[Sequence[Culprit]] = [x for x in combinations(changed, 2) if _are_linked(*x)]
        groups = groups[:_MOST_PAIRS]
        if len(changed) > 1:
            groups.append(changed)
        for group in groups:
            if not all(culprit in judged for culprit in group):
                continue
            edits = frozenset[Edit]().union(*(culprit.edits for culprit in group))
            before = frozenset[Edit]().union(*(culprit.before for culprit in group)) - edits
            joint = Culprit(edits, before)
            moves = list({move: None for culprit in group for move in judged[culprit]})
            if MixOutcome.BROKEN in self._compare(moves, before, [joint.after]):
                continue
            own = self._judge([joint], moves)[joint]
            if _verdict(own) in (Verdict.ROUNDING, Verdict.LESS_ACCURATE):
                judged = {x: y for x, y in judged.items() if x not in group} | {joint: own}
        return {culprit: own for culprit, own in judged.items() if own}

    def _narrow(self) -> None:
        """Narrow the worst culprits to their hunks."""
        ranked = sorted(self._judged.items(), key=lambda item: worst(item[1].values()).urgency)
        for culprit, judgements in ranked[:_MOST_NARROWED]:
            narrowed = self._narrowed(culprit, judgements)
            del self._judged[culprit]
            self._judged = _merged(self._judged, narrowed)

    def _narrowed(self, whole: Culprit, judgements: Judgements) -> dict[Culprit, Judgements]:
        """Narrow a culprit's definitions to their hunks, as far as those run alone."""
        edits = sorted(whole.edits, key=lambda edit: (edit.file, edit.line))
        hunks = [hunk for edit in edits for hunk in edit.hunks]
        if len(hunks) == len(edits):
            return {whole: judgements}
        # A value that isn't initialised moves with anything, even with a docstring.
        prose = frozenset(hunk for hunk in hunks if is_prose(hunk))
        hunks = [hunk for hunk in hunks if hunk not in prose]
        moves = list(judgements)
        culprits = MixSearch(self._diff, partial(self._compare, moves)).run(
            hunks, whole.before | prose
        )
        if _verdict(judgements) is Verdict.ROUNDING and culprits:
            guilty = frozenset[Edit]().union(*(culprit.edits for culprit in culprits))
            return {whole._replace(edits=guilty): judgements}
        parts = self._joined(self._judge(culprits, moves))
        # A hunk may look worse or better without the others than the whole definition is.
        if parts and min(_verdict(x).rank for x in parts.values()) == _verdict(judgements).rank:
            return parts
        return {whole: judgements}

    def _blame(self, culprit: Culprit, judgements: dict[ValueId, Judgement]) -> Blame:
        edits = {*culprit.edits, *self._diff.needs(culprit.edits)} - culprit.before
        shown = [x for x in edits if not (x.is_import and x.old is None)] or edits
        # Changed code says more than the imports and the new definitions that it uses.
        ordered = sorted(shown, key=lambda x: (x.old is None, x.is_import, x.file, x.line))
        places = tuple(place_of(edit, self._diff) for edit in ordered)
        return Blame(places, judgements, culprit.edits)


def place_of(edit: Edit, diff: Diff) -> Place:
    return Place(
        file=edit.file,
        lines=changed_lines(edit),
        definition=edit.definition,
        diff=tuple(diff_lines(edit)),
        commit=diff.commit_of(edit),
        files=edit.sources,
        is_addition=edit.old is None or edit.is_import,
    )


def _by_test(moves: Iterable[Move]) -> dict[int, list[Move]]:
    found: dict[int, list[Move]] = {}
    for move in moves:
        found.setdefault(move.id.test, []).append(move)
    return found


def _by_id(judgements: Judgements) -> dict[ValueId, Judgement]:
    return {move.id: found for move, found in judgements.items()}


def _merged(*parts: dict[Culprit, Judgements]) -> dict[Culprit, Judgements]:
    merged: dict[Culprit, Judgements] = {}
    for culprit, judgements in (item for part in parts for item in part.items()):
        merged.setdefault(culprit, {}).update(judgements)
    return merged


def _verdict(judgements: Judgements) -> Verdict:
    return worst(judgements.values()).verdict if judgements else Verdict.ROUNDING


def _are_linked(first: Culprit, second: Culprit) -> bool:
    return any(are_linked(a, b) for a in first.edits for b in second.edits)
