"""The process that ran a recording's tests then runs the probes that calibrate them.

Each probe runs in a pytest process of its own. A crash, a hang or a cache filled under another
rounding mode therefore can't reach this one, and every fixture is built under the probe.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import chain

from pytest_numgold.calibration.probed import Probed, ProbeRun
from pytest_numgold.calibration.tolerances import computed_in, scale_of
from pytest_numgold.capture.value import Asserted
from pytest_numgold.noise import chaos
from pytest_numgold.noise.measure import measure, stays_within
from pytest_numgold.noise.probes import SAMPLES, Probe, Trial, setup_of, trials_for
from pytest_numgold.noise.tolerance import UNSEEDED_SHARE
from pytest_numgold.report import words
from pytest_numgold.rerun.protocol import Status
from pytest_numgold.rerun.reruns import Reruns
from pytest_numgold.rerun.runs import Request, Run, Runs
from pytest_numgold.rerun.versions import WORKING_TREE
from pytest_numgold.results import TestRun
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Source

_REPEAT = Trial(Probe.REPEAT)
_PORTABLE = Trial(Probe.PORTABLE)
# A value whose bits vary has had other inputs if its statistics move by more than this share, which
# is ten times float32's default tolerance.
_OTHER_INPUTS = 1e-4

# These are the runs that each test needs, by its place among the session's.
Needs = Mapping[int, set[Trial]]


def prepare_probes(reruns: Reruns, run: TestRun | None = None) -> None:
    """Begin the imports of a test's probes. A spare core begins before any test is known."""
    if run is None:
        trials = {_REPEAT} if reruns.invocation.cores > 1 else set()
    else:
        trials = _trials_for(run) if _wants_probes(run) else set()
    if trials:
        reruns.prepare_forks({})
    if _PORTABLE in trials and (variables := _portable_variables()):
        reruns.prepare_forks(variables)


@cache
def _portable_variables() -> Mapping[str, str]:
    return setup_of(_PORTABLE).variables


def run_probes(reruns: Reruns) -> Probed:
    """Probe the tests that want it, in a process in which each computes what it did."""
    runs = Runs(reruns)
    needs = _needs(runs.tests)
    # Only a repeat with the very same bits shows that forks compute as this process did.
    if any(x.may_vary for test in needs for x in runs.session(test).values.values()):
        reruns.end_forks()
    if needs:
        runs.say(f"measuring the rounding noise of {words.count(len(needs), 'test')}")
    needs = _without_needless_repeats(runs, needs)
    results = _run(runs, needs)
    odd = [test for test in needs if _REPEAT in needs[test]]
    while odd := runs.escalate(x for x in odd if not _repeats(runs, x, results[x][_REPEAT])):
        results |= _run(runs, {test: {_REPEAT} for test in odd})
    results = _run(runs, needs)
    chaotic = [test for test in needs if _is_chaotic(runs, test, results[test])]
    if chaotic:
        tests = words.count(len(chaotic), "test")
        runs.say(f"rounding errors grow large in {tests}: taking {chaos.SAMPLES} more samples")
    for test, own in _run(runs, {test: _samples(needs[test]) for test in chaotic}).items():
        results[test] |= own
    reruns.end_forks()
    return _probed(runs, results)


def _trials_for(run: TestRun) -> set[Trial]:
    dtypes = (array.dtype for capture in run.captures for array in capture.entry.arrays)
    has_torch = any("torch.version" in capture.environment for capture in run.captures)
    trials = {_REPEAT, *trials_for(dtypes, has_torch=has_torch, has_gpu=run.has_gpu)}
    if has_torch:  # fused kernels and other orders of summation
        trials.add(Trial(Probe.RANDOM))
    if not run.has_gpu and (Trial(Probe.DOWN) in trials or not has_torch):
        trials.add(_PORTABLE)
    return trials


def _samples(trials: set[Trial]) -> set[Trial]:
    by_operator = Trial(Probe.RANDOM, 1) in trials
    probe = Probe.OPERATOR_SAMPLE if by_operator else Probe.SAMPLE
    return {Trial(probe, number) for number in range(chaos.SAMPLES)}


def _wants_probes(run: TestRun) -> bool:
    return any(capture.wants_probes for capture in run.captures)


def _needs(tests: list[TestRun]) -> Needs:
    """Return the probes of each test. A later width is only repeated, if it has other bits."""
    failed = {run.test for run in tests if not run.passed}
    needs = {}
    bits: dict[str, list[list[str]]] = {}
    for test, run in enumerate(tests):
        if run.test in failed or not _wants_probes(run):
            continue
        own = [capture.entry.reference_bits for capture in run.captures]
        if run.width == run.selected_widths[0]:
            needs[test] = _trials_for(run)
        elif own not in bits.get(run.test, ()):
            needs[test] = {_REPEAT}
        bits.setdefault(run.test, []).append(own)
    return needs


def _without_needless_repeats(runs: Runs, needs: Needs) -> Needs:
    """Run the other probes first, and repeat no test that has the same bits on other kernels.

    With a core for each probe it is quicker to make all the runs at once.
    """
    if len(set().union(*needs.values())) <= runs.reruns.invocation.cores:
        return needs
    others = {test: own - {_REPEAT} for test, own in needs.items() if _PORTABLE in own}
    steady = {}
    for test, own in _run(runs, others).items():
        run = own[_PORTABLE]
        if run.status is Status.PASSED and run.signature == runs.session(test).signature:
            steady[test] = others[test]
    return {**needs, **steady}


def _run(runs: Runs, needs: Needs) -> dict[int, dict[Trial, Run]]:
    slowest_first = list(Probe)
    requests = [Request(WORKING_TREE, test, trial) for test in needs for trial in needs[test]]
    requests.sort(key=lambda x: (slowest_first.index(x.trial.probe), x.trial.number))
    results: dict[int, dict[Trial, Run]] = {test: {} for test in needs}
    for request, run in runs.run(requests).items():
        results[request.test][request.trial] = run
    return results


def _probed(runs: Runs, results: dict[int, dict[Trial, Run]]) -> Probed:
    probed = Probed()
    for test, own in results.items():
        key = runs.tests[test].test
        for (probe, *_), run in own.items():
            if run.result and run.status is Status.PASSED:
                programs = sorted(run.reach.programs)
                probed.runs.setdefault(key, []).extend(
                    ProbeRun(probe, x, run.unreached, programs) for x in run.result.captures
                )
            elif probe not in SAMPLES:
                cause = run.details.partition("\n")[0]
                probed.notes.append(f"discarded the probe '{probe.value}' of {key}: {cause}")
    return probed


def _assertions(run: Run) -> dict[str, Asserted]:
    return {name: value.asserted for name, value in run.values.items() if value.asserted}


def _repeats(runs: Runs, test: int, again: Run, within: float = _OTHER_INPUTS) -> bool:
    session = runs.session(test)
    if again.status is not Status.PASSED:
        return False
    if again.signature == session.signature:
        return True
    first, second = _assertions(session), _assertions(again)
    if first.keys() != second.keys():
        return False
    return all(_is_like(first[name].capture, second[name].capture, within) for name in first)


def _is_like(first: StagedCapture, second: StagedCapture, within: float) -> bool:
    """Compare two runs by their bits, or by their statistics where the bits may vary."""
    if first.digests or first.entry.structure != second.entry.structure:
        return first.bits is not None and first.bits == second.bits
    for a, b in zip(first.entry.arrays, second.entry.arrays, strict=True):
        pairs = ((a.min, b.min), (a.max, b.max), (a.mean, b.mean))
        if any(abs((x or 0) - (y or 0)) > within * a.magnitude for x, y in pairs):
            return False
    return True


def _is_chaotic(runs: Runs, test: int, results: Mapping[Trial, Run]) -> bool:
    """Tell whether a test has a chaotic float for which it gives no tolerance and no rule."""
    if _REPEAT in results and not _repeats(runs, test, results[_REPEAT], within=UNSEEDED_SHARE):
        return False
    for name, asserted in _assertions(runs.session(test)).items():
        structure = asserted.capture.entry.structure
        others = [(trial.probe, _assertions(run).get(name)) for trial, run in results.items()]
        probed = [
            (x, y.staged.sources) for x, y in others if y and y.capture.entry.structure == structure
        ]
        if asserted.capture.wants_probes and probed and _has_chaotic_array(asserted, probed):
            return True
    return False


def _has_chaotic_array(
    asserted: Asserted, probed: Iterable[tuple[Probe, Mapping[str, Source]]]
) -> bool:
    entry, references = asserted.capture.entry, asserted.staged.references
    coarsest_eps = cache(lambda: chaos.coarsest_eps(x.source for x in references.values()))
    for array in entry.arrays:
        limits = float_format(array.dtype)
        is_plain = not (array.exact or array.sketch_of or array.up_to)
        is_small = 0 < math.prod(array.shape) <= chaos.MOST_SAMPLED
        if not (limits and is_plain and is_small) or entry.rules.has_tolerance(array.path):
            continue
        runs: dict[Probe, list[Source]] = {}
        for probe, sources in probed:
            runs.setdefault(probe, []).append(sources[array.path])
        reference = references[array.path]
        others = [*chain.from_iterable(runs.values())]
        # One of them has repeated the session's run, and is quicker to read.
        if stays_within(chaos.LEAST_SHARE * reference.magnitude / 2, others[0], others[1:]):
            continue
        dtype = computed_in([reference.source, *others], is_reached=True)
        scale = scale_of(reference, dtype, asserted.comparison.defaults)
        noise = measure(reference.source, runs, scale, by_element=True)
        if chaos.is_chaotic(noise, coarsest_eps()):
            return True
    return False
