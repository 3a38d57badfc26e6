"""`--golden-review` runs the working tree's tests on a base, and compares all that they compute."""

import re
from collections import Counter
from collections.abc import Sequence

from pytest_numgold.capture.sources import TestFiles
from pytest_numgold.check.context import Context
from pytest_numgold.edits.diff import changed_lines
from pytest_numgold.errors import BuildError, GitError, UsageError
from pytest_numgold.git import base_label, git, merge_base, top_of
from pytest_numgold.moved import Cause, Ground, Judgement, Review, Verdict
from pytest_numgold.moves.collect import Collector, deadline_for, time_limit
from pytest_numgold.moves.find import Depth, Moves, find_moves
from pytest_numgold.moves.history import History, Kind, Move
from pytest_numgold.report import evidence as wording
from pytest_numgold.report import words
from pytest_numgold.rerun.reruns import Reruns
from pytest_numgold.rerun.runs import Runs
from pytest_numgold.rerun.versions import Commit
from pytest_numgold.results import TestRun
from pytest_numgold.versions.interpreter import Interpreter
from pytest_numgold.versions.sources import is_compiled_source

_LONGEST_REASON = 200  # characters, which is two lines of a terminal


class Reviewer:
    """This reviews the working tree against a revision or another Python."""

    def __init__(self, context: Context, files: TestFiles, python: Interpreter | None) -> None:
        """It raises UsageError, before any test has run, if there can be no review."""
        self._context = context
        self._files = files
        self._python = python
        if context.owner.rank is not None:
            raise UsageError("--golden-review can't start a rank's base: run it without a launcher")
        label = python.label if python else self._find_commit(str(context.settings.review))
        self._review = Review(base=label)

    def _find_commit(self, revision: str) -> str:
        """Find the base, and return its label."""
        try:
            self._top = top_of(self._context.root)
        except GitError as error:
            raise UsageError(f"--golden-review needs a git repository ({error})") from None
        self._commit = merge_base(self._top, revision, "--golden-review")
        known = git(self._top, "ls-files", "-zco", "--exclude-standard").split("\0")
        sources = (x for x in known if x.endswith(".py") or is_compiled_source(x))
        if all(self._is_test(file) for file in sources):
            raise UsageError(
                f"--golden-review found no project code in {self._top}, only tests. It runs the "
                "tests as they are on both versions, so move the code to a module of its own."
            )
        return base_label(revision, self._commit)

    def _is_test(self, file: str) -> bool:
        root = self._context.root  # which may be reached through a link
        path = self._top / file
        if path.is_relative_to(root.resolve()):
            path = root / path.relative_to(root.resolve())
        return path in self._files

    def run(self, reruns: Reruns, collector: Collector) -> Review:
        """Give the collector what moved, and return the counts of all the rest."""
        review = self._review
        watched = [run for run in reruns.ledger.in_order() if run.watched]
        self._count_gaps(watched)
        review.staleness = reruns.ledger.staleness
        if not any(run.watched and run.watched.listings for run in watched):
            return review
        for run in watched:
            if run.watched and not run.watched.examples:
                self._files.add(self._context.root / run.file)
        for python in {None, self._python}:
            reruns.prepare_forks({}, python)
        try:
            base = self._python or Commit(reruns, self._commit, review.base, self._is_test)
        except (GitError, BuildError) as error:
            for line in f"The base can't run: {error}".splitlines():
                collector.note(line)
            return review
        runs = Runs(reruns, watches=True, deadline=deadline_for(watched))
        tests = [x for x, run in enumerate(runs.tests) if run.watched and run.has_run]
        runs.say(f"running {words.count(len(tests), 'test')} at {review.base}")
        found = find_moves(runs, base, tests, Depth.CAUSES)
        collector.add_findings(found.findings, review.base, is_python=self._python is not None)
        if not found.is_complete:
            review.is_complete = False
            collector.note(wording.out_of_time_text(time_limit(watched)))
        self._count(runs, tests, found, collector)
        if isinstance(base, Commit):
            self._count_quiet_edits(base, watched, found)
        return review

    def _count_gaps(self, tests: list[TestRun]) -> None:
        unreadable = Counter[str]()
        for run in tests:
            assert run.watched is not None
            unreadable.update(dict(run.watched.unreadable))
            for text in run.watched.left_out:
                self._review.left_out.setdefault(text, []).append(run.nodeid)
        self._review.unreadable = dict(unreadable.most_common())

    def _count(self, runs: Runs, tests: Sequence[int], found: Moves, collector: Collector) -> None:
        review = self._review
        listed = {move.id for move in found.moves}
        for test in found.compared:
            # The values of most tests are read only here, so they aren't kept.
            review.same += sum((test, name) not in listed for name in runs.session(test).read())
        for history in found.histories.values():
            if (old := history.olds[0]).has_stopped(history.session):
                # Without its path, which is another in each checkout.
                reason = re.sub(r" \(/.*\)$", "", old.details.strip().split("\n")[-1])
                tests_of_reason = review.cant_run.setdefault(
                    words.clipped(reason, _LONGEST_REASON), []
                )
                tests_of_reason.append(runs.tests[history.test].nodeid)
        for move in found.moves:
            self._count_move(move, found.histories[move.id.test], collector)

    def _count_move(self, move: Move, history: History, collector: Collector) -> None:
        review = self._review
        judgement = move.judgement
        cause = Cause.LIBRARIES if self._python else Cause.CODE
        if move.kind is Kind.STOPPED_REPEATING:
            judgement = Judgement(Verdict.UNDECIDED, Ground.STOPPED_REPEATING)
            cause = Cause.VARIATION
        if judgement:
            collector.add_judged(move.id, cause, judgement, base=review.base, is_reviewed=True)
            review.verdicts[judgement.verdict] = review.verdicts.get(judgement.verdict, 0) + 1
            review.partly_unrepeatable += move.kind is Kind.MOVED and move.is_unsteady
        elif move.kind is Kind.ONE_SIDED:
            review.on_one_side += not move.old.has_stopped(history.session)
        elif all((value := move.value_in(run)) and value.digests for run in (move.old, move.new)):
            review.same += 1
            review.partly_unrepeatable += 1
        else:
            review.unrepeatable += 1

    def _count_quiet_edits(self, base: Commit, tests: list[TestRun], found: Moves) -> None:
        review, diff = self._review, base.diff
        guilty = [edit.whole or edit for blame in found.findings.blames for edit in blame.edits]
        named = {*guilty, *diff.needs(guilty)}
        others = [edit for edit in diff.edits if edit not in named]
        functions = (x for run in tests if run.watched for x in run.watched.functions)
        unexecuted = diff.unexecuted(others, functions)
        review.unexecuted_edits = [f"{x.file}:{changed_lines(x)[0]}" for x in unexecuted]
        if review.has_compared:
            review.quiet_edits = len(others) - len(unexecuted)
