"""The probe runs of a calibration, started by the process that ran the tests.

Each kind of probe runs in a pytest process of its own. A crash, a hang or a cache filled under
another rounding mode therefore can't reach this one, and every fixture is built under the probe.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from pytest_numgold.calibration.probes import DIRECTED, RANDOM, Probe, Probed, probes_for
from pytest_numgold.environment.matching import on_accelerator
from pytest_numgold.golden.context import Context
from pytest_numgold.plugin.afterwards import Afterwards
from pytest_numgold.plugin.child.messages import Result, Task, Trouble
from pytest_numgold.plugin.child.process import Child
from pytest_numgold.plugin.outcome import Outcome
from pytest_numgold.runtime.random_rounding import RandomRounding
from pytest_numgold.runtime.rounding import Rounding, portable_variables
from pytest_numgold.runtime.variables import usable_cores
from pytest_numgold.store.manifest import StoredArray
from pytest_numgold.store.staged import Observation

_SLOWDOWN, _RANDOM_SLOWDOWN = 20, 200
_GRACE_SECONDS = 10

# By the place of a test's run in this process's history.
Needs = dict[int, set[Probe]]
Results = dict[tuple[int, Probe], Result]


class Probing(Afterwards):
    def __init__(self, config: pytest.Config, context: Context) -> None:
        super().__init__(config, context)
        self.found: Probed = Probed()

    def merge(self, found: object) -> None:
        other = msgspec.convert(found, Probed)
        self.found.notes += other.notes
        for test, runs in other.runs.items():
            self.found.runs.setdefault(test, []).extend(runs)

    def work(self) -> None:
        """A test that doesn't repeat alone may need what earlier ones left, so those run too."""
        needs = self._needs()
        results = self._run(needs, with_history=False)
        odd = {
            place: probes
            for place, probes in needs.items()
            if not _repeats(self.history[place], results[place, Probe.REPEAT])
            and any(
                x not in needs and self.history[x].key != self.history[place].key
                for x in range(place)
            )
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
            if run.key in failed or not any(x.wants_probes for x in run.observations):
                continue
            own = [observation.entry.reference_bits for observation in run.observations]
            if run.width == run.selected_widths[0]:
                needs[place] = probes_for(run.observations)
            elif own not in bits.get(run.key, ()):
                needs[place] = {Probe.REPEAT}
            bits.setdefault(run.key, []).append(own)
        return needs

    def _run(self, needs: Needs, *, with_history: bool) -> Results:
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

    def _side_by_side(self, needs: Needs) -> int:
        """A GPU's memory may not hold the model twice."""
        observations = (x for place in needs for x in self.history[place].observations)
        if any(on_accelerator(observation.environment) for observation in observations):
            return 1
        workers: int = getattr(self.config, "workerinput", {}).get("workercount", 1)
        return max(1, usable_cores() // workers)

    def _child(self, probe: Probe) -> Child:
        # A module compiled under directed rounding may hold other constants.
        variables = {"PYTHONDONTWRITEBYTECODE": "1"} if probe in DIRECTED else {}
        variables |= portable_variables() if probe is Probe.PORTABLE else {}
        return Child(self.config, self.context, variables=variables)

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


def _instrument(probe: Probe) -> object:
    if probe in RANDOM:
        return RandomRounding(RANDOM.index(probe))
    return Rounding(probe.value) if probe in DIRECTED else None


def _repeats(run: Outcome, result: Result) -> bool:
    """The stored inputs of `golden_given` aren't observed in a probe."""
    again = result.outcome.observations if result.outcome and not result.trouble else []
    first = [observation for observation in run.observations if observation.entry.layout is None]
    return len(again) == len(first) and all(map(_is_like, first, again))


def _is_like(first: Observation, second: Observation) -> bool:
    """Where bits aren't expected to repeat, other inputs still show in the statistics."""
    if first.digests or first.entry.structure != second.entry.structure:
        return first.bits is not None and first.bits == second.bits
    return all(map(_has_like_statistics, first.entry.arrays, second.entry.arrays))


def _has_like_statistics(first: StoredArray, second: StoredArray) -> bool:
    pairs = ((first.min, second.min), (first.max, second.max), (first.mean, second.mean))
    return all(abs((a or 0) - (b or 0)) <= 1e-4 * first.magnitude for a, b in pairs)
