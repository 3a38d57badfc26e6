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
from pytest_numgold.environment.matching import JAX_TF32, tf32_extent, tf32_switches
from pytest_numgold.noise import chaos
from pytest_numgold.noise.measure import measure, stays_within
from pytest_numgold.noise.probes import PRECISIONS, SAMPLES, Probe, Trial, setup_of, trials_for
from pytest_numgold.noise.tolerance import UNSEEDED_SHARE
from pytest_numgold.report import words
from pytest_numgold.rerun.protocol import Status
from pytest_numgold.rerun.reruns import Reruns
from pytest_numgold.rerun.runs import Request, Run, Runs
from pytest_numgold.rerun.variation import find_causes
from pytest_numgold.rerun.versions import WORKING_TREE
from pytest_numgold.results import TestRun
from pytest_numgold.store.staged import MOST_REPEATS, StagedCapture
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Source

_REPEAT = Trial(Probe.REPEAT)
_PORTABLE = Trial(Probe.PORTABLE)
_TF32 = Trial(Probe.TF32)
_TF32_CONVOLUTIONS = Trial(Probe.TF32_CONVOLUTIONS)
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
        trials = _trials_for(run)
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
    if any(trial.probe is not Probe.REPEAT for trials in needs.values() for trial in trials):
        runs.say(f"measuring the rounding noise of {words.count(len(needs), 'test')}")
    elif needs:
        runs.say(f"checking that the bits of {words.count(len(needs), 'test')} repeat")
    needs = _without_needless_repeats(runs, needs)
    results = _run(runs, needs)
    varying = _settle_processes(runs, results)
    needs = {x: own | _repeats_of(MOST_REPEATS * (x in varying)) for x, own in needs.items()}
    results = _run(runs, needs)
    convolving = [x for x in needs if _needs_tf32_convolutions(runs.tests[x], results[x])]
    for test, own in _run(runs, {x: {_TF32_CONVOLUTIONS} for x in convolving}).items():
        results[test] |= own
    chaotic = [test for test in needs if _is_chaotic(runs, test, results[test])]
    if chaotic:
        tests = words.count(len(chaotic), "test")
        runs.say(f"rounding errors grow large in {tests}: taking {chaos.SAMPLES} more samples")
    for test, own in _run(runs, {test: _samples(needs[test]) for test in chaotic}).items():
        results[test] |= own
    probed = _probed(runs, results)
    probed.causes = find_causes(runs, varying)
    reruns.end_forks()
    return probed


def _settle_processes(runs: Runs, results: Mapping[int, Mapping[Trial, Run]]) -> list[int]:
    """Give each test a process that repeats the session, and return those for which none does."""
    odd = [
        test
        for test, own in results.items()
        if not all(_repeats(runs, test, y) for x, y in own.items() if x.probe is Probe.REPEAT)
    ]
    unsettled = set(odd)
    while odd:
        # Where two repeats differ, the test itself varies, and no process would do better.
        twice = _run(runs, dict.fromkeys(odd, _repeats_of(2)))
        odd = runs.escalate(x for x in odd if not _differ(*twice[x].values()))
        again = _run(runs, dict.fromkeys(odd, _repeats_of(1)))
        unsettled -= {test for test in odd if _repeats(runs, test, again[test][_REPEAT])}
        odd = [test for test in odd if test in unsettled]
    last = _run(runs, dict.fromkeys(sorted(unsettled), _repeats_of(1)))
    return [test for test, own in last.items() if own[_REPEAT].status is Status.PASSED]


def _differ(first: Run, second: Run) -> bool:
    return first.status is second.status is Status.PASSED and first.signature != second.signature


def _repeats_of(count: int) -> set[Trial]:
    return {Trial(Probe.REPEAT, number) for number in range(count)}


def _trials_for(run: TestRun) -> set[Trial]:
    trials = _repeats_of(max((capture.repeats for capture in run.captures), default=0))
    if not any(capture.wants_probes for capture in run.captures):
        return trials
    dtypes = {array.dtype for capture in run.captures for array in capture.entry.arrays}
    has_torch = any("torch.version" in capture.environment for capture in run.captures)
    trials |= trials_for(dtypes, has_torch=has_torch, has_gpu=run.has_gpu)
    if has_torch:  # fused kernels and other orders of summation
        trials.add(Trial(Probe.RANDOM))
    if not run.has_gpu and (Trial(Probe.DOWN) in trials or not has_torch):
        trials.add(_PORTABLE)
    environment = run.captures[-1].environment
    is_wide = any(limits and not limits.is_narrow for limits in map(float_format, dtypes))
    if JAX_TF32 in tf32_switches(environment):
        trials.add(Trial(Probe.WITHOUT_TF32))
    elif (has_torch or run.has_jax) and is_wide and tf32_extent(environment) != "products":
        trials.add(_TF32)
    return trials


def _needs_tf32_convolutions(run: TestRun, results: Mapping[Trial, Run]) -> bool:
    has_any = _TF32 in results and results[_TF32].reach.has_convolutions
    return has_any and tf32_extent(run.captures[-1].environment) is None


def _samples(trials: set[Trial]) -> set[Trial]:
    by_operator = Trial(Probe.RANDOM, 1) in trials
    probe = Probe.OPERATOR_SAMPLE if by_operator else Probe.SAMPLE
    return {Trial(probe, number) for number in range(chaos.SAMPLES)}


def _needs(tests: list[TestRun]) -> Needs:
    """Return the probes of each test. A later width is only repeated, if it has other bits."""
    failed = {run.test for run in tests if not run.passed}
    needs = {}
    bits: dict[str, list[list[str]]] = {}
    for test, run in enumerate(tests):
        if run.test in failed or not (trials := _trials_for(run)):
            continue
        own = [capture.entry.reference_bits for capture in run.captures]
        if run.width == run.selected_widths[0]:
            needs[test] = trials
        elif own not in bits.get(run.test, ()):
            needs[test] = {trial for trial in trials if trial.probe is Probe.REPEAT}
        bits.setdefault(run.test, []).append(own)
    return needs


def _without_needless_repeats(runs: Runs, needs: Needs) -> Needs:
    """Run the other probes first, and repeat no test that has the same bits on other kernels.

    With a core for each probe it is quicker to make all the runs at once.
    """
    if len(set().union(*needs.values())) <= runs.reruns.invocation.cores:
        return needs
    once = {x: own for x, own in needs.items() if Trial(Probe.REPEAT, 1) not in own}
    others = {test: own - {_REPEAT} for test, own in once.items() if _PORTABLE in own}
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


def _repeats(runs: Runs, test: int, again: Run) -> bool:
    """Compare a run with the session's by their bits, or by statistics where the bits may vary."""
    if again.status is not Status.PASSED:
        return False
    session = runs.session(test)
    if again.signature == session.signature:
        return True
    first, second = _assertions(session), _assertions(again)
    return first.keys() == second.keys() and all(
        x.capture.bits == second[name].capture.bits
        if x.capture.digests
        else _is_like(x.capture, second[name].capture, _OTHER_INPUTS)
        for name, x in first.items()
    )


def _is_like(first: StagedCapture, second: StagedCapture, within: float) -> bool:
    """Tell whether the statistics of two runs differ by no more than a share of their size."""
    if first.entry.structure != second.entry.structure:
        return False
    for a, b in zip(first.entry.arrays, second.entry.arrays, strict=True):
        pairs = ((a.min, b.min), (a.max, b.max), (a.mean, b.mean))
        if any(abs((x or 0) - (y or 0)) > within * a.magnitude for x, y in pairs):
            return False
    return True


def _is_chaotic(runs: Runs, test: int, results: Mapping[Trial, Run]) -> bool:
    """Tell whether a test has a chaotic float for which it gives no tolerance and no rule."""
    own = {x: _assertions(run) for x, run in results.items() if x.probe not in PRECISIONS}
    for name, asserted in _assertions(runs.session(test)).items():
        capture = asserted.capture
        again = own.get(_REPEAT, {name: asserted}).get(name)
        if not (again and _is_like(capture, again.capture, UNSEEDED_SHARE)):
            return False
        others = [(trial.probe, assertions.get(name)) for trial, assertions in own.items()]
        probed = [
            (probe, other.staged.sources)
            for probe, other in others
            if other and other.capture.entry.structure == capture.entry.structure
        ]
        if capture.wants_probes and probed and _has_chaotic_array(asserted, probed):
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
