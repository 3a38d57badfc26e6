"""A `Runs` that calls functions in this process, under the real probes, in place of children."""

import math
import sys
import types
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

from pytest_numgold import results
from pytest_numgold.capture.names import OUTCOME
from pytest_numgold.capture.passive import read_passively
from pytest_numgold.capture.value import Value
from pytest_numgold.edits.diff import Diff
from pytest_numgold.moved import Unreached
from pytest_numgold.noise.probes import Probe, Trial, setup_of
from pytest_numgold.rerun.children import Probing, Together
from pytest_numgold.rerun.protocol import Status
from pytest_numgold.rerun.runs import OutOfTimeError, Run
from pytest_numgold.rerun.versions import WORKING_TREE, Commit, Mix
from pytest_numgold.values.encoding import digest

BASE = "the base"


def run_of(values, **facts):
    """Return a run that gave these values, by name."""
    listing, arrays = {}, {}
    for name, value in values.items():
        if name == OUTCOME:
            listing[name] = {"": value}
            continue
        leaves = read_passively(value).leaves
        listing[name] = {path: digest(leaf) for path, leaf in leaves.items()}
        arrays |= {listing[name][path]: leaf.array.copy() for path, leaf in leaves.items()}
    found = {name: Value(parts, arrays.__getitem__) for name, parts in listing.items()}
    return Run(lambda: found, listing, **facts)


class FakeRuns:
    """`compute(version, test)` returns a test's values by name, or yields them until it raises."""

    watches, notes_calls = True, False

    def __init__(self, compute, count=1, *, has_torch=False, unreached=(), most_runs=math.inf):
        self.compute, self.unreached, self.most_runs = compute, set(unreached), most_runs
        self.tests = [
            results.TestRun(
                test=f"t{n}.py::t", nodeid="", width=None, has_torch=has_torch, seconds=n
            )
            for n in range(count)
        ]
        self.rungs, self.children, self.said = Counter(), [], []
        self.say, self.rung = self.said.append, 0
        self._known = {}
        self.start_session()

    def start_session(self):
        tests = range(len(self.tests))
        self._sessions = [self._make(WORKING_TREE, test, Trial(), rung=2) for test in tests]

    def session(self, test):
        return self._sessions[test]

    def first_look(self, base, tests):
        self.children.append((base, Trial()))
        return {test: self._make(base, test, Trial()) for test in tests}

    def run(self, requests):
        keys = {
            x: (self._same_as(x.version), x.test, x.trial, self.rungs[x.test]) for x in requests
        }
        missing = [key for key in dict.fromkeys(keys.values()) if key not in self._known]
        self.children += dict.fromkeys((key[0], key[2]) for key in missing)
        if len(self.children) > self.most_runs:
            raise OutOfTimeError
        self._known |= {key: self._make(*key) for key in missing}
        return {request: self._known[key] for request, key in keys.items()}

    def observe(self, versions, tests, instrument):
        found = [{} for _ in versions]
        for own, version in zip(found, versions, strict=True):
            for test in tests:
                with instrument as own[test]:
                    dict(self.compute(version, test))
        return found

    def escalate(self, tests):
        escalated = [test for test in tests if self.rungs[test] < 2]
        self.rungs.update(escalated)
        return escalated

    def escalate_fully(self, tests):
        for test in tests:
            self.rungs[test] = 2

    @property
    def probes(self):
        return {trial.probe for _, trial in self.children} - {Probe.PLAIN, Probe.REPEAT}

    def _same_as(self, version):
        return version.base if isinstance(version, Mix) and not version.edits else version

    def _make(self, version, test, trial, rung=0):
        setup, values, facts, called = setup_of(trial), {}, {}, set()
        self.rung = rung
        widening = setup.in_process if trial.probe is Probe.FLOAT64 else ()
        with ExitStack() as stack:
            reach = stack.enter_context(Probing(Together([*widening, *setup.in_tests])))
            if self.notes_calls:
                stack.callback(sys.setprofile, sys.getprofile())
                sys.setprofile(lambda frame, *_: called.add(frame.f_code))
            try:
                values.update(self.compute(version, test))
            except Exception as error:  # noqa: BLE001
                facts = {"status": Status.FAILED, "details": repr(error)}
        functions = [(code.co_filename, code.co_firstlineno) for code in called]
        result = results.TestRun(
            test="",
            nodeid="",
            width=None,
            has_torch=self.tests[test].has_torch,
            watched=results.Watched(listings={}, generators={}, functions=functions),
        )
        unreached = setup.unreached & {*self.unreached, Unreached.IMPORTS}
        run = run_of(values, result=result, unreached=frozenset(unreached), **facts)
        return replace(run, reach=reach)


def two_versions(old, new, **options):
    """Return the runs of one test, whose value "x" comes from one of two functions."""
    return FakeRuns(lambda version, _: {"x": (old if version is BASE else new)()}, **options)


class BranchRuns(FakeRuns):
    """Each test is an expression over the names of lib.py, in any mix of a real branch's edits."""

    notes_calls = True

    def __init__(self, project, old, new, *tests, **options):
        project.file("lib.py", old).commit().file(".git/base/lib.py", old).file("lib.py", new)
        self.root, self.base = project.root, Commit.__new__(Commit)
        self.find_edits()

        def compute(version, test):
            source = new if version is WORKING_TREE else old
            if isinstance(version, Mix):
                source = self.base.diff.variant(version.edits).get("lib.py", old)
            module = types.ModuleType("lib")
            exec(compile(source, str(project.root / "lib.py"), "exec"), vars(module))
            return {"x": eval(tests[test], vars(module))}

        super().__init__(compute, len(tests), **options)

    def find_edits(self):
        self.base.diff = Diff(self.root, "main", self.root / ".git/base", [])
