"""This search names the edits that move some values, and gives each its own verdict."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import combinations

from pytest_numgold.edits.diff import are_linked, changed_lines, diff_lines
from pytest_numgold.edits.search import Culprit, Edits, MixOutcome, MixSearch
from pytest_numgold.edits.source import Edit
from pytest_numgold.moved import Judgement, Place, Verdict
from pytest_numgold.moves.blame import Blame, Findings
from pytest_numgold.moves.history import Move
from pytest_numgold.moves.verdicts import UNJUDGED, judge_all, question_on
from pytest_numgold.noise.verdict import worst
from pytest_numgold.report import words
from pytest_numgold.rerun.protocol import Status
from pytest_numgold.rerun.runs import Request, Run, Runs
from pytest_numgold.rerun.versions import WORKING_TREE, Commit, Mix, Version

# Each pair of edits that may undo each other costs several runs, so no more are tried.
_MOST_PAIRS = 20

# This gives the verdict on each value that a culprit moves.
Judgements = dict[Move, Judgement]


class EditSearch:
    """This searches the edits since a commit for those that make the moves."""

    def __init__(self, runs: Runs, base: Commit, moves: Sequence[Move], findings: Findings) -> None:
        self._runs = runs
        self._base = base
        self._diff = base.diff
        self._moves = moves
        self._findings = findings
        self._judged: dict[Culprit, Judgements] = {}
        self._doubtful: set[Move] = set()

    def run(self) -> set[Move]:
        """Fill the findings, and return the moves that the edits which ran don't account for.

        If it runs out of time, the findings have what is known by then.
        """
        try:
            self._find_culprits()
            self._runs.say(f"judging {words.count(len(self._judged), 'edit')}")
            self._judged = self._joined(self._judge(list(self._judged), self._moves))
            for culprit, judgements in list(self._judged.items()):
                narrowed = self._narrowed(culprit, judgements)
                del self._judged[culprit]
                self._judged |= narrowed
        finally:
            self._findings.blames += [self._blame(*item) for item in self._judged.items()]
        named = {move for judgements in self._judged.values() for move in judgements}
        self._findings.unexplained |= {move.id for move in self._moves if move not in named}
        return self._doubtful | {x for x in self._moves if x.id in self._findings.unexplained}

    def _find_culprits(self) -> None:
        open_moves = list(self._moves)
        while open_moves:
            # The cheapest test finds edits, which may then account for the others too.
            test = min((x.id.test for x in open_moves), key=lambda x: self._runs.tests[x].seconds)
            own = [move for move in open_moves if move.id.test == test]
            edits = self._candidates(own)
            name = self._runs.tests[test].test
            self._runs.say(f"trying {words.count(len(edits), 'edit')} on {name}")
            search = MixSearch(self._diff, partial(self._compare, own))
            try:
                search.run(edits)
            finally:
                self._judged |= {x: dict.fromkeys(own, UNJUDGED) for x in search.culprits}
            self._findings.unexplained |= {x.id for x in self._unlike_now(search.culprits, own)}
            others = [move for move in open_moves if move.id.test != test]
            open_moves = self._unlike_now(self._judged, others)

    def _candidates(self, moves: list[Move]) -> list[Edit]:
        """Return the edits without the functions that a test doesn't call, if the rest suffice."""
        result = moves[0].new.result
        functions = result.watched.functions if result and result.watched else ()
        likely = self._diff.without_uncalled(functions)
        if not self._unlike_now([Culprit(frozenset(likely))], moves):
            return likely
        # Another process or a compiler may run them, or else the move is only chance.
        self._doubtful.update(moves)
        return self._diff.edits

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
        mixes = [edits for culprit in culprits for edits in (culprit.before, culprit.after)]
        runs = dict(zip(mixes, self._plain_runs(mixes, moves), strict=True))
        pairs = []
        questions = []
        for culprit in culprits:
            for move in moves:
                old, new = runs[culprit.before][move.id.test], runs[culprit.after][move.id.test]
                if move.is_same_in(old, new) is False:
                    pairs.append((culprit, move))
                    after = self._version(culprit.after, move, new)
                    questions.append(question_on(move, Mix(self._base, culprit.before), after))
        judged: dict[Culprit, Judgements] = {culprit: {} for culprit in culprits}
        for (culprit, move), found in zip(pairs, judge_all(self._runs, questions), strict=True):
            judged[culprit][move] = found
        return judged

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

    def _narrowed(self, whole: Culprit, judgements: Judgements) -> dict[Culprit, Judgements]:
        """Narrow a culprit's definitions to their hunks, as far as those run alone."""
        edits = sorted(whole.edits, key=lambda edit: (edit.file, edit.line))
        hunks = [hunk for edit in edits for hunk in edit.hunks]
        if len(hunks) == len(edits):
            return {whole: judgements}
        moves = list(judgements)
        culprits = MixSearch(self._diff, partial(self._compare, moves)).run(hunks, whole.before)
        if _verdict(judgements) is Verdict.ROUNDING and culprits:
            guilty = frozenset[Edit]().union(*(culprit.edits for culprit in culprits))
            return {whole._replace(edits=guilty): judgements}
        parts = self._joined(self._judge(culprits, moves))
        # A hunk may look worse or better without the others than the whole definition is.
        if parts and min(_verdict(x).rank for x in parts.values()) == _verdict(judgements).rank:
            return parts
        return {whole: judgements}

    def _blame(self, culprit: Culprit, judgements: Judgements) -> Blame:
        edits = {*culprit.edits, *self._diff.needs(culprit.edits)} - culprit.before
        shown = [x for x in edits if not (x.is_import and x.old is None)] or edits
        # Changed code says more than the imports and the new definitions that it uses.
        ordered = sorted(shown, key=lambda x: (x.old is None, x.is_import, x.file, x.line))
        by_id = {move.id: found for move, found in judgements.items()}
        return Blame(tuple(map(self._place, ordered)), by_id, culprit.edits)

    def _place(self, edit: Edit) -> Place:
        return Place(
            file=edit.file,
            lines=changed_lines(edit),
            definition=edit.definition,
            diff=tuple(diff_lines(edit)),
            commit=self._diff.commit_of(edit),
            files=edit.sources,
        )


def _verdict(judgements: Judgements) -> Verdict:
    return worst(judgements.values()).verdict if judgements else Verdict.ROUNDING


def _are_linked(first: Culprit, second: Culprit) -> bool:
    return any(are_linked(a, b) for a in first.edits for b in second.edits)
