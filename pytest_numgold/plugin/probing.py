"""The probe runs of a calibration, started by the process that ran the tests.

Each kind of probe runs in a pytest process of its own. A crash, a hang or a cache filled under
another rounding mode therefore can't reach this one, and every fixture is built under the probe.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from pytest_numgold.calibration.probes import DIRECTED, RANDOM, Probe, Probed, probes_for
from pytest_numgold.environment.matching import on_accelerator
from pytest_numgold.golden.context import Context
from pytest_numgold.plugin.afterwards import Afterwards
from pytest_numgold.plugin.child.messages import Result, Task, Trouble
from pytest_numgold.plugin.child.process import Child
from pytest_numgold.plugin.child.template import Templates
from pytest_numgold.plugin.outcome import Outcome
from pytest_numgold.runtime.rounding import RandomRounding, Rounding, portable_variables
from pytest_numgold.runtime.variables import usable_cores
from pytest_numgold.store.manifest import StoredArray
from pytest_numgold.store.staged import StagedCapture

_SLOWDOWN, _RANDOM_SLOWDOWN = 20, 200
_GRACE_SECONDS = 10

# By the place of a test's run in this process's history.
Needs = dict[int, set[Probe]]
Results = dict[tuple[int, Probe], Result]


class Probing(Afterwards):
    def __init__(self, config: pytest.Config, context: Context) -> None:
        super().__init__(config, context)
        self.found: Probed = Probed()
        self._templates = Templates(config)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """A spare core begins the probes' imports before it is known that a test needs them."""
        self._templates.take_variables()
        if session.items and self._cores() > 1:
            self._templates.prepare(_variables(Probe.REPEAT))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        result = yield
        for run in filter(_wants_probes, self.history[-1:]):
            for probe in probes_for(run.observations):
                self._templates.prepare(_variables(probe))
        return result

    def merge(self, found: object) -> None:
        other = msgspec.convert(found, Probed)
        self.found.notes += other.notes
        for test, runs in other.runs.items():
            self.found.runs.setdefault(test, []).extend(runs)

    def work(self) -> None:
        """A test that doesn't repeat may need a new process, or what earlier tests left."""
        needs = self._needs()
        # Only a repeat with the very same bits shows that forks compute as this process did.
        if not all(observation.digests for observation in self._values(needs)):
            self._templates.close()
        self._templates.seal()
        results = self._run(needs, with_history=False)
        odd = {
            place: probes
            for place, probes in needs.items()
            if not _repeats(self.history[place], results[place, Probe.REPEAT])
            and (self._templates.have_forked or self._lacked_history(place, needs))
        }
        results |= self._run(odd, with_history=True)
        for (place, probe), result in results.items():
            key = self.history[place].key
            if result.outcome and not result.trouble:
                runs = self.found.runs.setdefault(key, [])
                runs += [(probe, observation) for observation in result.outcome.observations]
            else:
                self.found.notes.append(
                    f"discarded the probe '{probe.value}' of {key}: {result.details}"
                )

    def _needs(self) -> Needs:
        """A later width is only repeated, and only if it has other bits than those before."""
        failed = {run.key for run in self.history if not run.passed}
        needs, bits = {}, dict[str, list[list[str]]]()
        for place, run in enumerate(self.history):
            if run.key in failed or not _wants_probes(run):
                continue
            own = [observation.entry.reference_bits for observation in run.observations]
            if run.width == run.selected_widths[0]:
                needs[place] = probes_for(run.observations)
            elif own not in bits.get(run.key, ()):
                needs[place] = {Probe.REPEAT}
            bits.setdefault(run.key, []).append(own)
        return needs

    def _lacked_history(self, place: int, needs: Needs) -> bool:
        key = self.history[place].key
        return any(x not in needs and self.history[x].key != key for x in range(place))

    def _values(self, needs: Needs) -> Iterator[StagedCapture]:
        return (x for place in needs for x in _results_of(self.history[place]))

    def _run(self, needs: Needs, *, with_history: bool) -> Results:
        """It closes the templates, so only the first round has forks."""
        places = {x: [place for place in needs if x in needs[place]] for x in Probe}
        children = {probe: self._child(probe) for probe in Probe if places[probe]}

        def run(probe: Probe) -> Results:
            wanted = places[probe]
            order = range(wanted[-1] + 1) if with_history else wanted
            results = dict(zip(order, self._run_in(children[probe], probe, order), strict=True))
            return {(place, probe): results[place] for place in wanted}

        with ThreadPoolExecutor(self._side_by_side(needs)) as pool:
            try:
                return {key: x for each in pool.map(run, children) for key, x in each.items()}
            finally:
                for child in children.values():
                    child.kill()
                self._templates.close()

    def _side_by_side(self, needs: Needs) -> int:
        """A GPU's memory may not hold the model twice."""
        if any(on_accelerator(observation.environment) for observation in self._values(needs)):
            return 1
        return self._cores()

    def _cores(self) -> int:
        workers: int = getattr(self.config, "workerinput", {}).get("workercount", 1)
        return max(1, usable_cores() // workers)

    def _child(self, probe: Probe) -> Child:
        variables = _variables(probe)
        template = self._templates.get(variables)
        return Child(self.config, self.context, variables=variables, template=template)

    def _run_in(self, child: Child, probe: Probe, order: Sequence[int]) -> list[Result]:
        runs, results = [self.history[place] for place in order], []
        # Any test may be the one that pays for a shared fixture in the probe.
        slowest = max(run.seconds for run in self.history[: order[-1] + 1])
        slowdown = _RANDOM_SLOWDOWN if probe in RANDOM else _SLOWDOWN
        for run, following in zip(runs, [*runs[1:], None], strict=True):
            width = run.width if probe is Probe.REPEAT else 1
            limit = slowdown * run.seconds + 2 * slowest + _GRACE_SECONDS
            task = Task(run.key, width, following and following.key, _instrument(probe), limit)
            result = child.run(task)
            if result.trouble is Trouble.CRASHED:
                result = result._replace(details=f"it crashed, or ran for more than {limit:.0f} s")
            results.append(result)
        child.finish()
        return results


def _variables(probe: Probe) -> dict[str, str]:
    # A module compiled under directed rounding may hold other constants.
    variables = {"PYTHONDONTWRITEBYTECODE": "1"}
    return variables | (portable_variables() if probe is Probe.PORTABLE else {})


def _instrument(probe: Probe) -> object:
    if probe in RANDOM:
        return RandomRounding(RANDOM.index(probe))
    return Rounding(probe.value) if probe in DIRECTED else None


def _wants_probes(run: Outcome) -> bool:
    return any(observation.wants_probes for observation in run.observations)


def _results_of(run: Outcome) -> list[StagedCapture]:
    """Without the stored inputs of `golden_given`, which a probe doesn't observe."""
    return [observation for observation in run.observations if observation.entry.layout is None]


def _repeats(run: Outcome, result: Result) -> bool:
    again = result.outcome.observations if result.outcome and not result.trouble else []
    first = _results_of(run)
    return len(again) == len(first) and all(map(_is_like, first, again))


def _is_like(first: StagedCapture, second: StagedCapture) -> bool:
    """Where bits aren't expected to repeat, other inputs still show in the statistics."""
    if first.digests or first.entry.structure != second.entry.structure:
        return first.bits is not None and first.bits == second.bits
    return all(map(_has_like_statistics, first.entry.arrays, second.entry.arrays))


def _has_like_statistics(first: StoredArray, second: StoredArray) -> bool:
    pairs = ((first.min, second.min), (first.max, second.max), (first.mean, second.mean))
    return all(abs((a or 0) - (b or 0)) <= 1e-4 * first.magnitude for a, b in pairs)
