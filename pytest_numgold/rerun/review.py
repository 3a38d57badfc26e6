"""`--golden-review`: the working tree's tests on a base, and the edits that move their values."""

import re
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from pytest_numgold.capture.sources import TestFiles
from pytest_numgold.check.context import Context
from pytest_numgold.edits.diff import Diff, changed_lines
from pytest_numgold.errors import BuildError, GitError, UsageError
from pytest_numgold.git import base_label, changed_files, git, merge_base, top_of
from pytest_numgold.report import words
from pytest_numgold.rerun.blame import Search, blames_of, named_edits, search_for
from pytest_numgold.rerun.protocol import Rerun
from pytest_numgold.rerun.reruns import Reruns
from pytest_numgold.rerun.variants import EditSearch
from pytest_numgold.rerun.versions import (
    FORKED,
    Assertion,
    OutOfTimeError,
    time_limit,
)
from pytest_numgold.rerun.watched import (
    Repeats,
    WatchedVersions,
    confirm,
    files_of,
    has_stopped,
    run_on_both,
)
from pytest_numgold.results import Cause, MovedValue, Review, TestRun, Verdict
from pytest_numgold.runtime.start import process_start
from pytest_numgold.versions.checkout import Checkout
from pytest_numgold.versions.interpreter import Interpreter
from pytest_numgold.versions.project import is_compiled_source

_ALONE = replace(FORKED, only_their_files=True, watch="arrays")
# Each is tried where the one before it doesn't compute what the test did. The last gives the
# same order to a set of strings in every process, as forks do.
_WAYS = (
    _ALONE,
    replace(_ALONE, after_earlier_tests=True),
    replace(
        _ALONE,
        after_earlier_tests=True,
        only_their_files=False,
        may_fork=False,
        variables={"PYTHONHASHSEED": "0"},
    ),
)
_MOST_SHARES = 4  # each takes as much memory as the session did


class Reviewer:
    def __init__(self, context: Context, files: TestFiles, python: Interpreter | None) -> None:
        """Raises UsageError, before any test has run, if there can be no review."""
        self._context, self._files, self._python = context, files, python
        if context.owner.rank is not None:
            raise UsageError("--golden-review can't start a rank's base: run it without a launcher")
        label = python.label if python else self._find_commit(str(context.settings.review))
        self.review = Review(base=label)
        self._base: tuple[Checkout, Diff] | None = None
        self._searches: list[Search] = []
        self._first: dict[int, Rerun] = {}  # the base's first answer, by the id of each test run
        self._shared: set[tuple[object, ...]] = set()

    def _find_commit(self, revision: str) -> str:
        """Returns its label."""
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
        inside = path.is_relative_to(root.resolve())
        return (root / path.relative_to(root.resolve()) if inside else path) in self._files

    def run(self, reruns: Reruns) -> Review:
        review = self.review
        tests = [run for run in reruns.ledger.in_order() if run.watched]
        self._note_gaps(tests)
        review.staleness = reruns.ledger.staleness
        if not any(run.watched and run.watched.listings for run in tests):
            return review
        for run in (x for x in tests if x.watched and not x.watched.examples):
            self._files.add(self._context.root / run.file)
        try:
            self._base = None if self._python else self._check_out(reruns, tests)
        except (GitError, BuildError) as error:
            review.notes += f"The base can't run: {error}".splitlines()
            return review
        limit = time_limit(tests)
        try:
            self._compare(reruns, tests, time.monotonic() + limit)
        except OutOfTimeError:
            review.is_complete = False
            review.notes.append(
                f"The review stopped at its limit of {limit:.0f} s. Select fewer tests, or name "
                "a nearer base."
            )
        reruns.finish()
        self._conclude()
        if self._base:
            self._count_quiet_edits(self._base[1], tests)
        return review

    def _note_gaps(self, tests: list[TestRun]) -> None:
        unreadable = Counter[str]()
        for run in tests:
            assert run.watched is not None
            unreadable.update(dict(run.watched.unreadable))
            for text in run.watched.left_out:
                self.review.left_out.setdefault(text, []).append(run.nodeid)
        self.review.unreadable = dict(unreadable.most_common())

    def _check_out(self, reruns: Reruns, tests: list[TestRun]) -> tuple[Checkout, Diff]:
        checkout, report = reruns.check_out(self._commit), self._context.settings.report
        checkout.take(filter(self._is_test, changed_files(self._top, self._commit)))
        left_out = {Path(run.goldens[1]) for run in tests}
        return checkout, checkout.diff([*left_out, *([report] if report else [])])

    def _compare(self, reruns: Reruns, tests: list[TestRun], deadline: float) -> None:
        checkout = self._base[0] if self._base else None
        tests = [run for run in tests if not run.skipped or run.is_xfail]
        reruns.invocation.say(f"running {words.count(len(tests), 'test')} at {self.review.base}")
        for python in {None, self._python}:
            reruns.prepare_forks({}, python)
        conditions = replace(_ALONE, checkout=checkout, python=self._python, watch="digests")
        shares = _shares(tests, reruns.invocation.cores)
        answers = reruns.run_all([(share, conditions) for share in shares])
        self._first = {
            id(run): rerun
            for share, own in zip(shares, answers, strict=True)
            for run, rerun in zip(share, own, strict=True)
        }
        reader, differing = WatchedVersions(reruns, [], _ALONE, deadline), []
        for run in tests:
            rerun = self._first[id(run)]
            if files_of(rerun.run) == files_of(run) and not has_stopped(run, rerun):
                self.review.same += len(self._own_names(reader, run))
            else:
                differing.append(run)
        if differing and checkout:
            checkout.add_ignored_data(older_than=process_start().time)
        if differing:
            reruns.invocation.say(f"comparing {words.count(len(differing), 'test')} again")
        for way in _WAYS:
            # In reverse, a test shows whether it depends on those before it.
            groups = _by_worker(differing) if way.after_earlier_tests else [differing[::-1]]
            differing = []
            for group in filter(None, groups):
                versions = WatchedVersions(reruns, group, way, deadline)
                versions.base, versions.python = self._base, self._python
                differing += self._look_closer(versions, is_last=way is _WAYS[-1])

    def _own_names(self, versions: WatchedVersions, run: TestRun) -> list[str]:
        """The values of a shared fixture count for the first of its tests alone."""
        assert run.watched is not None
        own = {
            fixture: file
            for fixture, file in run.watched.listings.items()
            if not fixture or (fixture, file, run.width) not in self._shared
        }
        self._shared.update((fixture, file, run.width) for fixture, file in own.items() if fixture)
        return list(versions.joined(*own.items()))

    def _look_closer(self, versions: WatchedVersions, *, is_last: bool) -> list[TestRun]:
        """Returns the tests that don't compute in this way what they did in the session."""
        tests = [Repeats(versions, x, self._first[id(run)]) for x, run in enumerate(versions.tests)]
        run_on_both(versions, tests, "plain")
        run_on_both(versions, [test for test in tests if not test.has_repeated], "again")
        # The other tests of such a file may have repeated by chance.
        files = {x.test.file for x in tests if not is_last and x.depends_on_others}
        chosen = [test for test in tests if test.test.file not in files]
        for test in reversed(chosen):
            names, unpaired = self._own_names(versions, test.test), test.unpaired()
            test.names, test.is_like_session = [x for x in names if x not in unpaired], not is_last
            if not has_stopped(test.test, test.olds[0]):
                self.review.on_one_side += len(unpaired)
        confirm(versions, chosen)
        values = []
        for test in chosen:
            values += (moved := test.moved())
            self._count(versions, test, set(test.names) - {value.name for value in moved})
        if values:
            self._searches.append(search := search_for(versions, values))
            search.run()
        return [x.test for x in tests if x.test.file in files]

    def _count(self, versions: WatchedVersions, runs: Repeats, names: set[str]) -> None:
        """The values of one test that haven't moved."""
        review, test, new, old = self.review, runs.test, runs.news[0], runs.olds[0]
        if stopped := has_stopped(test, old):
            reason = re.sub(r" \(/.*\)$", "", old.details.strip().split("\n")[-1])
            review.cant_run.setdefault(words.clipped(reason, 200), []).append(test.nodeid)
        elif test.passed:
            review.on_one_side += len(versions.listing(old.run).keys() - versions.listing(test))
        for value in (Assertion(runs.place, name) for name in names):
            if not any(value.name in versions.listing(x.run) for x in runs.olds):
                review.on_one_side += not stopped
            elif value in versions.varying and runs.has_stopped_repeating(value):
                move = MovedValue(
                    test=test.test,
                    name=value.name,
                    width=test.width,
                    cause=Cause.VARIATION,
                    verdict=Verdict.UNDECIDED,
                    evidence="it differs from run to run, but repeats on the base",
                    base=review.base,
                )
                review.moves.append(move)
            elif versions.parts(value, new) and versions.parts(value, old):
                review.same += 1
                review.partly_unrepeatable += value in versions.varying
            else:
                review.unrepeatable += 1

    def _conclude(self) -> None:
        review, blames = self.review, blames_of(self._searches)
        review.edits = list(named_edits(blames))
        for search in self._searches:
            review.notes += [x for x in search.notes(review.base) if x not in review.notes]
            for value, found in search.judgements().items():
                test = search.versions.tests[value.test]
                key = test.test, test.width, value.name
                review.partly_unrepeatable += value in search.versions.varying
                move = MovedValue(
                    test=test.test,
                    name=value.name,
                    width=test.width,
                    cause=Cause.LIBRARIES if self._python else Cause.CODE,
                    verdict=found.verdict,
                    evidence=found.evidence,
                    base=review.base,
                    move=found.move,
                    groups=[group for group, blame in enumerate(blames) if key in blame.values],
                )
                review.moves.append(move)
        review.moves.sort(key=lambda x: (x.verdict and x.verdict.rank, -(x.move or 0), x.test))

    def _count_quiet_edits(self, diff: Diff, tests: list[TestRun]) -> None:
        review, searches = self.review, (x for x in self._searches if isinstance(x, EditSearch))
        guilty = [
            x.whole or x for search in searches for y in search.judged for x in y.culprit.edits
        ]
        named = {*guilty, *diff.needs(guilty)}
        others = [edit for edit in diff.edits if edit not in named]
        unexecuted = diff.unexecuted(
            others, (x for y in tests if y.watched for x in y.watched.functions)
        )
        review.unexecuted_edits = [f"{x.file}:{changed_lines(x)[0]}" for x in unexecuted]
        review.quiet_edits = len(others) - len(unexecuted) if review.same or review.moves else 0


def _by_worker(tests: Iterable[TestRun]) -> list[list[TestRun]]:
    by_worker = groupby(sorted(tests, key=lambda run: run.worker), key=lambda run: run.worker)
    return [list(own) for _, own in by_worker]


def _shares(tests: list[TestRun], cores: int) -> list[list[TestRun]]:
    """For one process each: the tests of a worker, or else whole files of about equal times."""
    if len(by_worker := _by_worker(tests)) > 1:
        return by_worker
    seconds: dict[str, float] = {}
    for run in tests:
        seconds[run.file] = seconds.get(run.file, 0) + run.seconds
    loads, share_of = [0.0] * min(cores, _MOST_SHARES), {}
    for file in sorted(seconds, key=lambda file: -seconds[file]):
        share_of[file] = least = loads.index(min(loads))
        loads[least] += seconds[file]
    return [[x for x in tests if share_of[x.file] == share] for share in set(share_of.values())]
