"""`--golden-review` runs the working tree's tests on a base, and compares all that they compute."""

import re
from collections import Counter
from functools import partial
from pathlib import Path

from pytest_numgold.capture.listings import Listings
from pytest_numgold.capture.names import OUTCOME
from pytest_numgold.capture.sources import TestFiles
from pytest_numgold.check.context import Context
from pytest_numgold.compare.diagnosis.picture import drawn_difference
from pytest_numgold.errors import BuildError, GitError, UsageError
from pytest_numgold.git import base_label, git, merge_base, top_of
from pytest_numgold.moved import Cause, MovedValues, Review
from pytest_numgold.moves.accounting import account_for_edits
from pytest_numgold.moves.blame import Findings
from pytest_numgold.moves.collect import Collector, deadline_for, time_limit
from pytest_numgold.moves.find import Depth, Moves, find_moves
from pytest_numgold.moves.history import History, Kind, Move
from pytest_numgold.moves.inputs import try_other_inputs
from pytest_numgold.moves.trailers import Trailers, accept_changes
from pytest_numgold.moves.verdicts import STOPPED_REPEATING
from pytest_numgold.noise.verdict import worst
from pytest_numgold.report import evidence as wording
from pytest_numgold.report import words
from pytest_numgold.report.moves import early_edit_lines
from pytest_numgold.rerun.reruns import Reruns
from pytest_numgold.rerun.runs import OutOfTimeError, Runs
from pytest_numgold.rerun.versions import Commit
from pytest_numgold.results import TestRun
from pytest_numgold.versions.interpreter import Interpreter
from pytest_numgold.versions.sources import is_compiled_source

_LONGEST_REASON = 200  # characters, which is two lines of a terminal
# With so many, it takes long to account for the quiet ones, so the others are printed first.
_MANY_EDITS = 10


class Reviewer:
    """This reviews the working tree against a revision or another Python."""

    def __init__(self, context: Context, files: TestFiles, python: Interpreter | None) -> None:
        """It raises UsageError, before any test has run, if there can be no review."""
        self._context = context
        self._files = files
        self._python = python
        if context.owner.rank is not None:
            raise UsageError("--golden-review can't start a rank's base: run it without a launcher")
        self._trailers: Trailers | None = None
        self._imported: dict[Path, bool] = {}
        label = python.label if python else self._find_commit(str(context.settings.review))
        self._review = Review(base=label)

    def prepare(self, reruns: Reruns) -> None:
        """Start on the base while the tests run."""
        if not self._python:
            reruns.prepare_checkout(self._top, self._commit)

    def _find_commit(self, revision: str) -> str:
        """Find the base, and return its label."""
        try:
            self._top = top_of(self._context.root)
        except GitError as error:
            raise UsageError(f"--golden-review needs a git repository ({error})") from None
        self._commit = merge_base(self._top, revision, "--golden-review")
        known = git(self._top, "ls-files", "-zco", "--exclude-standard").split("\0")
        self._sources = sources = [x for x in known if x.endswith(".py") or is_compiled_source(x)]
        if all(self._files.is_loaded(self._path_of(file)) for file in sources):
            raise UsageError(
                f"--golden-review found no project code in {self._top}, only tests. It runs the "
                "tests as they are on both versions, so move the code to a module of its own."
            )
        self._trailers = Trailers.since(self._top, self._commit)
        return base_label(revision, self._commit)

    def _path_of(self, file: str) -> Path:
        root = self._context.root  # which may be reached through a link
        path = self._top / file
        if path.is_relative_to(root.resolve()):
            return root / path.relative_to(root.resolve())
        return path

    def _is_test(self, file: str) -> bool:
        """Tell whether the base gets a file as the working tree has it."""
        path = self._path_of(file)
        if self._files.is_loaded(path):
            return True
        folder = self._files.folder_of(path)
        return folder is not None and not (path.suffix == ".py" and self._is_imported(folder))

    def _is_imported(self, folder: Path) -> bool:
        """Tell whether the project's own code imports from a folder of tests."""
        if folder not in self._imported:
            statement = rf"^\s*(from [\w.]*\b{folder.name}\b[\w.]* import|"
            statement += rf"import [\w.]*\b{folder.name}\b|from [\w.]+ import {folder.name}\b)"
            paths = (self._path_of(file) for file in self._sources if file.endswith(".py"))
            self._imported[folder] = any(
                re.search(statement.encode(), path.read_bytes(), re.MULTILINE)
                for path in paths
                if path.is_relative_to(folder.parent) and path.is_file() and path not in self._files
            )
        return self._imported[folder]

    def run(self, reruns: Reruns, collector: Collector) -> MovedValues:
        """Review the session, and return that with all else that the collector has."""
        try:
            self._compare(reruns, collector)
        except OutOfTimeError:
            self._review.is_complete = False
        except KeyboardInterrupt:
            self._review.is_complete = False
            self._review.was_interrupted = True
        if not (self._review.is_complete or self._review.was_interrupted):
            collector.note(wording.out_of_time_text(time_limit(reruns.ledger.in_order())))
        found = collector.result(self._review)
        accept_changes(found, self._trailers)
        return found

    def _compare(self, reruns: Reruns, collector: Collector) -> None:
        review = self._review
        watched = [run for run in reruns.ledger.in_order() if run.watched]
        self._count_gaps(watched)
        review.staleness = reruns.ledger.staleness
        if not watched:
            return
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
            return
        runs = Runs(reruns, watches=True, deadline=deadline_for(watched))
        tests = [test for test, run in enumerate(runs.tests) if run.watched]
        runs.say(f"running {words.count(len(tests), 'test')} at {review.base}")
        found = find_moves(runs, base, tests, Depth.CAUSES)
        review.is_complete, review.was_interrupted = found.is_complete, found.was_interrupted
        self._count(runs, found, collector)
        add_findings = partial(
            collector.add_findings, found.findings, review.base, is_python=self._python is not None
        )
        try:
            if isinstance(base, Commit) and found.is_complete:
                assert found.evidence is not None
                if len(base.diff.edits) >= _MANY_EDITS:
                    add_findings()
                    for line in early_edit_lines(collector.result(None).groups):
                        runs.say(line)
                review.other_edits = account_for_edits(base.diff, runs.tests, found)
                try_other_inputs(runs, base, found.evidence, found.findings, review)
        finally:
            self._draw(found.findings)
            add_findings()  # Accounting for the other edits may have added some.

    def _draw(self, findings: Findings) -> None:
        """Give each edit a picture of its worst move, if a page is to show it."""
        settings, staging = self._context.settings, self._context.staging
        if not (settings.report and settings.report.suffix.lower().startswith(".htm") and staging):
            return
        for place, blame in enumerate(findings.blames):
            found = worst(blame.judgements.values())
            if len(found.digests) == 2 and found.example and found.example.index:
                old, new = map(Listings(staging).array, found.digests)
                difference = drawn_difference(new, old, settings.defaults)
                findings.blames[place] = blame._replace(difference=difference)

    def _count_gaps(self, tests: list[TestRun]) -> None:
        unreadable = Counter[str]()
        for run in tests:
            assert run.watched is not None
            unreadable.update(dict(run.watched.unreadable))
            for text in run.watched.left_out:
                self._review.left_out.setdefault(text, []).append(run.nodeid)
        self._review.unreadable = dict(unreadable.most_common())

    def _count(self, runs: Runs, found: Moves, collector: Collector) -> None:
        review = self._review
        listed = {move.id for move in found.moves}
        for test in found.compared:
            # The values of most tests are read only here, so they aren't kept.
            session = runs.session(test)
            values = (session.skim or session.read)().items()
            same = (x for name, x in values if name != OUTCOME and (test, name) not in listed)
            # A test sees most values several times: as a result, in a variable and in an assertion.
            review.same += len({tuple(value.digests.values()) for value in same} - {()})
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
            judgement = STOPPED_REPEATING
            cause = Cause.VARIATION
        if judgement:
            collector.add_judged(move.id, cause, judgement, base=review.base, is_reviewed=True)
            review.verdicts[judgement.verdict] = review.verdicts.get(judgement.verdict, 0) + 1
            review.partly_unrepeatable += move.kind is Kind.MOVED and move.is_random
        elif move.kind is Kind.ECHO or move.id.name == OUTCOME:
            return
        elif move.kind is Kind.ONE_SIDED:
            review.on_one_side += not move.old.has_stopped(history.session)
        elif not move.is_random:
            review.within_variation += 1
        elif all((value := move.value_in(run)) and value.digests for run in (move.old, move.new)):
            review.same += 1
            review.partly_unrepeatable += 1
        else:
            review.unrepeatable += 1
