"""`Runs` gives the values that the session's tests compute on any version, under any probe.

It makes each run once, and knows for each test how faithful a process it needs.
"""

import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from pytest_numgold.capture.listings import Listing, Listings
from pytest_numgold.capture.recorder import whole_listing
from pytest_numgold.capture.value import Asserted, Value
from pytest_numgold.check.context import Context
from pytest_numgold.compare.values import Comparison
from pytest_numgold.edits.diff import Variant
from pytest_numgold.environment.fields import Environment
from pytest_numgold.moved import Unreached
from pytest_numgold.noise.probes import DIRECTED, Instrument, Probe, Trial, setup_of
from pytest_numgold.report import words
from pytest_numgold.rerun.children import Inherited, Probing, Reach, Together
from pytest_numgold.rerun.conditions import Conditions, children_at_once
from pytest_numgold.rerun.protocol import AS_BEFORE, Rerun, Status
from pytest_numgold.rerun.reruns import Reruns
from pytest_numgold.rerun.versions import (
    Base,
    Commit,
    Mix,
    Report,
    Version,
    in_shares,
)
from pytest_numgold.results import TestRun
from pytest_numgold.store.folder import Folder, Golden
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.versions.interpreter import Interpreter
from pytest_numgold.versions.project import own_code

# A test may take so many times as long as it did. A probe of each operator or call costs up to 50.
_SLOWDOWN = 20
_PROBE_SLOWDOWN = 200
_GRACE_SECONDS = 20
# A base's first run may be of far slower code, and nothing is known of it yet.
_BASE_SLOWDOWN = 100
_BASE_GRACE_SECONDS = 60
# A line of progress is shown after so long a silence.
_QUIET_SECONDS = 10
# Each process of a first look takes as much memory as the session did.
_MOST_SHARES = 4


class OutOfTimeError(Exception):
    """The deadline of a search has passed."""


class Request(NamedTuple):
    """This asks for one run of one test."""

    version: Version
    test: int  # its place in `Runs.tests`
    trial: Trial = Trial()


@dataclass(frozen=True, eq=False)
class Run:
    """This is what one run of one test gave."""

    read: Callable[[], dict[str, Value]] = dict
    signature: object = None  # equal for two runs only if all their values have the same bits
    status: Status = Status.PASSED
    details: str = ""
    result: TestRun | None = None
    unreached: frozenset[Unreached] = frozenset()
    reach: Reach = field(default_factory=Reach)
    read_sides: Callable[[], dict[str, Value]] = dict
    skim: Callable[[], dict[str, Value]] | None = None  # in a review: `read`, but for the pickles

    @cached_property
    def values(self) -> dict[str, Value]:
        """Return its values by name, in the order in which the test computed them."""
        return self.read()

    def find(self, name: str) -> Value | None:
        """Return one of its values, or a side of one of its calls of `assert_agrees`."""
        return self.values.get(name) or self.read_sides().get(name)

    def has_bits_of(self, other: "Run") -> bool:
        """Tell whether both gave the same values. Only one may have pickled its tables."""
        if self.signature == other.signature:
            return True
        if not (self.skim and other.skim):
            return False
        own, theirs = ({x: y.digests for x, y in run.read().items()} for run in (self, other))
        return own == theirs

    def has_stopped(self, session: "Run") -> bool:
        """Tell whether it didn't get through a test that the session got through."""
        if self.status is Status.PASSED:
            return False
        return self.signature is None or session.status is Status.PASSED


class Runs:
    """This runs the tests of the session again."""

    def __init__(
        self, reruns: Reruns, *, watches: bool = False, deadline: float = math.inf
    ) -> None:
        """With `watches`, the values are all that a review sees, and otherwise the goldens."""
        self.reruns = reruns
        self.tests = reruns.ledger.in_order()
        self.watches = watches
        self.deadline = deadline
        self.say = reruns.invocation.say
        self._context = reruns.context
        self._ladder = _ladder(reruns.context, watches=watches)
        self.fastest = self._ladder[0]
        self._rungs: dict[int, int] = {}  # of the tests that need more than the first
        self._known: dict[tuple[object, int, Trial, int], Run] = {}
        self._first_looks: dict[Base, dict[int, Run]] = {}
        self._variants: dict[Mix, Variant | None] = {}
        self._environments: dict[object, Environment] = {}
        self._begun = 0
        self._ended = 0
        self._last_said = time.monotonic()

    @property
    def staging(self) -> Path:
        """Return the folder for what the children pass on."""
        assert self._context.staging is not None
        return self._context.staging.root

    def session(self, test: int) -> Run:
        """Return what a test gave in the session itself."""
        run = self.tests[test]
        status = Status.PASSED if run.passed else Status.FAILED
        return self._run_of(test, Rerun(status=status, run=run))

    def first_look(self, base: Base, tests: Sequence[int]) -> dict[int, Run]:
        """Run tests on a base as fast as can be: in order, in shares, and keeping no arrays.

        In a review, a test that gives all that it gave in the session is left out of the result.
        """
        known = self._first_looks.setdefault(base, {})
        missing = [test for test in tests if test not in known]
        if isinstance(base, Report):
            known |= {test: _reported(base, self.tests[test]) for test in missing}
        elif missing:
            conditions = replace(
                self.fastest,
                checkout=base.checkout if isinstance(base, Commit) else None,
                python=base if isinstance(base, Interpreter) else None,
                watch="digests" if self.watches else None,
                slowdown=_BASE_SLOWDOWN,
                grace=_BASE_GRACE_SECONDS,
            )
            runs = [self.tests[test] for test in missing]
            count = children_at_once([(runs, conditions)], self.reruns.invocation.cores)
            shares = in_shares(runs, min(count, _MOST_SHARES) if self.watches else 1)
            batches = [([missing[place] for place in share], conditions) for share in shares]
            for answers in self._run_batches(batches):
                known |= {x: self._run_of(x, y) for x, y in answers.items() if y is not AS_BEFORE}
        return {test: known[test] for test in tests if test in known}

    def run(self, requests: Iterable[Request]) -> dict[Request, Run]:
        """Make those of the runs that aren't known yet, side by side, and return them all."""
        keys = {request: self._key(request) for request in requests}
        missing = [*{key: x for x, key in keys.items() if key not in self._known}.values()]
        runs = self._make(missing, probes_imports=True)
        # Rounding on import may change the ids of tests, or fail a module.
        again = [x for x in missing if _probes_imports(x.trial) and runs[x].signature is None]
        again = [x for x in again if runs[x].status not in (Status.TIMED_OUT, Status.CRASHED)]
        # The two directions are a pair, so both must leave the imports alone.
        pairs = [x._replace(trial=Trial(probe)) for x in again for probe in DIRECTED]
        runs |= self._make([x for x in dict.fromkeys(pairs) if x in runs], probes_imports=False)
        self._known |= {keys[request]: run for request, run in runs.items()}
        return {request: self._known[key] for request, key in keys.items()}

    def observe(
        self, versions: Sequence[Version], tests: Sequence[int], instrument: Instrument
    ) -> list[dict[int, Any]]:
        """Return what an instrument gives for each test on each version, with its own fixtures."""
        conditions = replace(
            self._ladder[max(self._rungs.get(test, 0) for test in tests)],
            instrument=instrument,
            shares_fixtures=False,
            watch=None,
            slowdown=_PROBE_SLOWDOWN,
        )
        results = self._run_batches([(list(tests), self.on(x, conditions)) for x in versions])
        return [{test: rerun.observed for test, rerun in own.items()} for own in results]

    def observe_processes(
        self, instruments: Mapping[Any, Any], tests: Sequence[int], in_test: Any
    ) -> list[dict[int, Any]]:
        """Run tests on each version under its own instrument, and return what `in_test` gives."""
        usual = replace(self.fastest, instrument=in_test, watch="nothing", slowdown=_PROBE_SLOWDOWN)
        results = self._run_batches(
            [
                (list(tests), self.on(version, replace(usual, process_instrument=instrument)))
                for version, instrument in instruments.items()
            ]
        )
        return [{test: rerun.observed for test, rerun in own.items()} for own in results]

    def at_width(self, test: int, width: int) -> Run:
        """Run a test of the working tree at another width."""
        [answers] = self._run_batches([([test], replace(self.conditions(test), width=width))])
        return self._run_of(test, answers[test])

    def conditions(self, test: int) -> Conditions:
        """Return the conditions that a test is known to need."""
        return self._ladder[self._rungs.get(test, 0)]

    def escalate(self, tests: Iterable[int]) -> list[int]:
        """Give tests a process that is more like the session's, and return those that have one."""
        escalated = []
        for test in tests:
            later = range(self._rungs.get(test, 0) + 1, len(self._ladder))
            rung = next((x for x in later if self._is_more_faithful(x, test)), None)
            if rung is not None:
                self._rungs[test] = rung
                escalated.append(test)
        return escalated

    def escalate_fully(self, tests: Iterable[int]) -> None:
        """Run tests after all that came before them from now on, each time in a new process."""
        self._rungs |= dict.fromkeys(tests, len(self._ladder) - 1)

    def _is_more_faithful(self, rung: int, test: int) -> bool:
        conditions = self._ladder[rung]
        if self.watches:
            return True
        if not conditions.after_earlier_tests:
            return self.reruns.has_forked
        own = self.tests[test]
        earlier = itertools.islice(self.tests, test)
        return any(x.worker == own.worker and x.test != own.test for x in earlier)

    def _key(self, request: Request) -> tuple[object, int, Trial, int]:
        """Return what decides a run. Two mixes with the same files are one version."""
        version: object = request.version
        if isinstance(version, Mix):
            files = self._files(version)
            if files is not None:
                version = (version.base, *sorted(files.items())) if files else version.base
        return version, request.test, request.trial, self._rungs.get(request.test, 0)

    def _files(self, mix: Mix) -> Variant | None:
        if mix not in self._variants:
            self._variants[mix] = mix.base.diff.variant(mix.edits)
        return self._variants[mix]

    def _make(self, requests: list[Request], *, probes_imports: bool) -> dict[Request, Run]:
        runs = {}
        groups: dict[tuple[Version, Trial, int, str], list[int]] = {}
        for request in requests:
            version, test, trial = request
            if isinstance(version, Report):
                runs[request] = _reported(version, self.tests[test])
            elif isinstance(version, Mix) and self._files(version) is None:
                runs[request] = Run(status=Status.NO_START)  # it isn't valid Python
            else:
                worker = (
                    self.tests[test].worker if self.conditions(test).after_earlier_tests else ""
                )
                groups.setdefault((version, trial, self._rungs.get(test, 0), worker), []).append(
                    test
                )
        batches = []
        for (version, trial, rung, _), tests in groups.items():
            conditions = self._under(trial, self._ladder[rung], probes_imports=probes_imports)
            # In reverse, a test shows whether it depends on those before it.
            order = sorted(tests, reverse=self.watches and not rung)
            batches.append((order, self.on(version, conditions)))
        results = self._run_batches(batches)
        for (version, trial, *_), answers in zip(groups, results, strict=True):
            unreached = setup_of(trial).unreached
            if not probes_imports:
                unreached |= {Unreached.IMPORTS}
            for test, rerun in answers.items():
                runs[Request(version, test, trial)] = self._run_of(test, rerun, unreached)
        return runs

    def _under(self, trial: Trial, conditions: Conditions, *, probes_imports: bool) -> Conditions:
        if trial.probe in (Probe.PLAIN, Probe.REPEAT):
            return conditions
        setup = setup_of(trial, self.packages)
        in_tests: Any = Together(setup.in_tests)
        in_process: Any = Together(setup.in_process if probes_imports else ())
        if setup.is_inherited and setup.in_tests:
            in_tests = Inherited(in_tests)
        elif setup.is_inherited:
            in_process = Inherited(in_process)
        return replace(
            conditions,
            instrument=Probing(in_tests),
            process_instrument=in_process,
            variables={**conditions.variables, **setup.variables},
            options=setup.options,
            width=1 if setup.is_serial else None,
            forgives=True,
            slowdown=_PROBE_SLOWDOWN,
        )

    @cached_property
    def packages(self) -> frozenset[str]:
        """Return the project's own packages, in case they are installed like libraries."""
        own = own_code(self._context.root)
        return (
            frozenset(name for x in own.distributions for name in x.modules) if own else frozenset()
        )

    def on(self, version: Version, conditions: Conditions) -> Conditions:
        """Return the conditions for a version."""
        if isinstance(version, Interpreter):
            return replace(conditions, python=version)
        if isinstance(version, Commit):
            version = Mix(version, frozenset())
        if not isinstance(version, Mix):
            return conditions
        version.base.add_ignored_data()
        checkout = version.base.checkout.variant((version.edits and self._files(version)) or {})
        return replace(conditions, checkout=checkout)

    def _run_batches(self, batches: list[tuple[list[int], Conditions]]) -> list[dict[int, Rerun]]:
        if not batches:
            return []
        if time.monotonic() > self.deadline:
            raise OutOfTimeError
        self._begun += sum(len(tests) for tests, _ in batches)
        answers = self.reruns.run_all(
            [([self.tests[x] for x in own], y) for own, y in batches], self._show_progress
        )
        return [dict(zip(x, y, strict=True)) for (x, _), y in zip(batches, answers, strict=True)]

    def _show_progress(self, count: int) -> None:
        """Count some tests that have run. The threads that wait for the children call this."""
        self._ended += count
        if time.monotonic() - self._last_said >= _QUIET_SECONDS:
            self._last_said = time.monotonic()
            # Some tests need those before them too.
            total = max(self._begun, self._ended)
            self.say(f"{self._ended:,} of {words.count(total, 'rerun')} so far")

    def _run_of(self, test: int, rerun: Rerun, unreached: Collection[Unreached] = ()) -> Run:
        result = rerun.run
        if result is None:
            return Run(status=rerun.status, details=rerun.details)
        for capture in result.captures:  # thousands of copies would fill the memory
            facts = tuple(capture.environment.items())
            capture.environment = self._environments.setdefault(facts, capture.environment)
        reach = rerun.observed or Reach()
        signature: object
        skim = None
        if self.watches:
            listings = result.watched.listings if result.watched else {}
            signature = files = {x: y for x, y in listings.items() if self._counts(test, x)}
            read = partial(self._watched_values, files, whole_listing)
            skim = partial(self._watched_values, files, Listings.listing)
        else:
            signature = {x.name: x.digests or x.entry.reference_bits for x in _goldens(result)}
            read = partial(_asserted_values, self._context, result, _goldens(result))
        used = frozenset(unreached)
        if rerun.observed:
            used &= reach.uses(result)
        sides = partial(_asserted_values, self._context, result, result.live_captures)
        return Run(read, signature, rerun.status, rerun.details, result, used, reach, sides, skim)

    def _counts(self, test: int, fixture: str) -> bool:
        """Tell whether a fixture's values count for this test, which is only for its first."""
        return (test, fixture) not in self._later_uses

    @cached_property
    def _later_uses(self) -> set[tuple[int, str]]:
        first_tests: dict[tuple[str, str, int | None], int] = {}
        later = set()
        for test, run in enumerate(self.tests):
            if not run.watched or (run.skipped and not run.is_xfail):
                continue
            for fixture, file in run.watched.listings.items():
                if fixture and first_tests.setdefault((fixture, file, run.width), test) != test:
                    later.add((test, fixture))
        return later

    def _watched_values(
        self, files: Mapping[str, str], load: Callable[[Listings, str], Listing]
    ) -> dict[str, Value]:
        assert self._context.staging is not None
        listings = Listings(self._context.staging)
        values = {}
        for fixture, file in files.items():
            for name, digests in load(listings, file).items():
                value = Value(digests, listings.array, is_shared=bool(fixture))
                values[f"{name} in the fixture {fixture}" if fixture else name] = value
        return values


def _ladder(context: Context, *, watches: bool) -> list[Conditions]:
    """Return the kinds of process, from the fastest to the one that is most like the session's."""
    forked = Conditions(may_fork=True, slowdown=_SLOWDOWN, grace=_GRACE_SECONDS)
    if not watches:
        # An explanation watches its tests too, to learn which functions they call.
        forked = replace(forked, watch="digests" if context.settings.explain else None)
        new = replace(forked, may_fork=False)
        return [forked, new, replace(new, after_earlier_tests=True)]
    alone = replace(forked, only_their_files=True, watch="arrays")
    # The hash seed gives a set of strings the same order in every process, as a fork does.
    last = replace(alone, may_fork=False, only_their_files=False, variables={"PYTHONHASHSEED": "0"})
    return [alone, *(replace(x, after_earlier_tests=True) for x in (alone, last))]


def _probes_imports(trial: Trial) -> bool:
    return trial.probe in DIRECTED and not trial.number


def _reported(report: Report, test: TestRun) -> Run:
    values, has_passed = report.look_up(test)
    signature = {name: value.digests for name, value in values.items()}
    if has_passed:
        return Run(lambda: values, signature)
    return Run(lambda: values, signature, Status.FAILED, "it failed in the report")


def _goldens(result: TestRun) -> list[StagedCapture]:
    """Return its captures without the stored inputs of `golden_given`, which no code computes."""
    return [capture for capture in result.captures if capture.entry.layout is None]


def _asserted_values(
    context: Context, result: TestRun, captures: Iterable[StagedCapture]
) -> dict[str, Value]:
    assert context.staging is not None
    folder = Folder(context.staging)
    path = manifest_path(result.golden)
    values = {}
    for capture in captures:
        staged = Golden(capture.entry, folder, path, at_hand=capture.at_hand)
        comparison = Comparison(capture.entry.rules, context.settings.defaults, diagnoses=False)
        values[capture.name] = Value.of_assertion(Asserted(capture, staged, comparison))
    return values
