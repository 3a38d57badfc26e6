"""A probe is a way to run a test again that shows its rounding noise. This is the table of them."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from enum import Enum
from typing import Any, NamedTuple

from pytest_numgold.moved import Unreached
from pytest_numgold.runtime.float64 import Float64
from pytest_numgold.runtime.jax64 import JaxFloat64
from pytest_numgold.runtime.nudging import NudgedFunctions
from pytest_numgold.runtime.random_rounding import RandomRounding
from pytest_numgold.runtime.rounding import (
    Direction,
    Rounding,
    RoundingOnImport,
    ShakenRounding,
    can_direct_rounding,
    portable_variables,
)
from pytest_numgold.runtime.tf32 import JaxTf32, TorchTf32
from pytest_numgold.values.dtypes import float_format

Instrument = AbstractContextManager[Any]


class Probe(Enum):
    """The slowest probes come first, so that they start first."""

    RANDOM = "random"  # each torch operator in a wider type, rounded at random
    FLOAT64 = "float64"  # each operator of torch and JAX in float64
    PORTABLE = "portable"  # on the oldest instruction set
    TF32 = "TF32"  # the factors of all convolutions and products in 10 bits
    TF32_CONVOLUTIONS = "TF32 in convolutions"  # as torch has it on a GPU by default
    WITHOUT_TF32 = "without TF32"  # for JAX on a GPU, which no other probe reaches
    DETERMINISTIC = "deterministic"  # under --golden-deterministic
    PLAIN = "plain"  # as the test ran, at its own width
    REPEAT = "repeat"  # the same, in another process
    DOWN = "down"  # every operation rounded down
    UP = "up"
    SAMPLE = "sample"  # one of many that round at random, for a chaotic result
    OPERATOR_SAMPLE = "operator sample"  # the same where only the random probe reaches


DIRECTED = (Probe.DOWN, Probe.UP)
SAMPLES = (Probe.SAMPLE, Probe.OPERATOR_SAMPLE)
PRECISIONS = (Probe.TF32, Probe.TF32_CONVOLUTIONS, Probe.WITHOUT_TF32)
# No probe takes more seeds than this, so the samples begin after them.
_FIRST_SAMPLE = 100


class Trial(NamedTuple):
    """This is one run under a probe. Runs of other numbers draw from other seeds."""

    probe: Probe = Probe.PLAIN
    number: int = 0
    shared: frozenset[str] = frozenset()  # the inputs that a run in float64 leaves rounded


class Setup(NamedTuple):
    """This says how to make one run under a probe."""

    in_tests: tuple[Instrument, ...] = ()  # entered around each test
    in_process: tuple[Instrument, ...] = ()  # entered once, before the project is imported
    variables: Mapping[str, str] = {}
    options: Mapping[str, object] = {}  # of pytest
    is_serial: bool = True  # a rounding mode belongs to one thread
    is_inherited: bool = True  # by the Python processes that a test starts
    unreached: frozenset[Unreached] = frozenset()  # if the test uses them


_BEYOND_TORCH = frozenset({Unreached.PROGRAMS, Unreached.XLA, Unreached.IMPORTS})
_BEYOND_CPU = frozenset({Unreached.PROGRAMS, Unreached.XLA, Unreached.GPU})


def setup_of(trial: Trial, packages: Collection[str] = ()) -> Setup:
    """Return how to make a run. `packages` are the project's own."""
    probe, number, _ = trial
    if probe in (Probe.PLAIN, Probe.REPEAT):
        return Setup(is_serial=False, unreached=frozenset(Unreached))
    if probe is Probe.DETERMINISTIC:
        return Setup(options={"golden_deterministic": True}, is_serial=False)
    if probe in PRECISIONS:
        return _in_other_precision(probe)
    if probe is Probe.PORTABLE:
        unreached = frozenset({Unreached.PROGRAMS, Unreached.GPU, Unreached.IMPORTS})
        return Setup(variables=portable_variables(), unreached=unreached)
    if probe is Probe.FLOAT64:
        widening = Float64(keeps_wide_draws=number > 0, shared=trial.shared)
        # Only this process was traced, so what it shares says nothing of others.
        both = widening, JaxFloat64(keeps_wide_draws=number > 0)
        return Setup(in_process=both, is_serial=False, is_inherited=not trial.shared)
    if probe is Probe.RANDOM:
        return Setup(
            in_tests=(RandomRounding(number),), is_inherited=False, unreached=_BEYOND_TORCH
        )
    if probe is Probe.OPERATOR_SAMPLE:
        return setup_of(Trial(Probe.RANDOM, _FIRST_SAMPLE + number))
    if probe is Probe.SAMPLE:
        shaken = ShakenRounding(_FIRST_SAMPLE + number)
        return Setup(in_tests=(shaken,), unreached=_BEYOND_CPU | {Unreached.IMPORTS})
    return _directed(probe, number, packages)


def _in_other_precision(probe: Probe) -> Setup:
    if probe is Probe.WITHOUT_TF32:
        return Setup(variables={"JAX_DEFAULT_MATMUL_PRECISION": "highest"}, is_serial=False)
    in_torch = TorchTf32(in_products=probe is Probe.TF32)
    in_jax = (JaxTf32(),) if probe is Probe.TF32 else ()
    return Setup(in_tests=(in_torch,), in_process=in_jax, is_serial=False, is_inherited=False)


def _directed(probe: Probe, number: int, packages: Collection[str]) -> Setup:
    """Return one of a pair that round in opposite directions.

    The first pair rounds all down and all up. In the later ones each line has its own direction.
    """
    nudged = NudgedFunctions(2 * number + DIRECTED.index(probe), packages)
    if number:
        shaken = ShakenRounding(number, is_mirrored=probe is Probe.UP)
        return Setup(in_tests=(nudged, shaken), unreached=_BEYOND_CPU | {Unreached.IMPORTS})
    direction: Direction = "up" if probe is Probe.UP else "down"
    return Setup(
        in_tests=(nudged, Rounding(direction)),
        in_process=(nudged, RoundingOnImport(direction, packages)),
        unreached=_BEYOND_CPU,
    )


def unreached_by_all(runs: Iterable[frozenset[Unreached]]) -> frozenset[Unreached]:
    """Return what none of some runs reached, given what each of them didn't."""
    return frozenset(Unreached).intersection(*runs)


def trials_for(dtypes: Iterable[str], *, has_torch: bool, has_gpu: bool) -> set[Trial]:
    """Return the pairs of probes that can move values of these dtypes.

    The rounding mode reaches neither a GPU nor the 16-bit types, which are rounded in software.
    """
    narrow = [limits.is_narrow for limits in map(float_format, dtypes) if limits]
    trials = set()
    if can_direct_rounding() and not (has_torch and narrow and all(narrow)):
        trials |= {Trial(Probe.DOWN), Trial(Probe.UP)}
    if has_torch and (has_gpu or any(narrow) or not trials):
        trials |= {Trial(Probe.RANDOM, 0), Trial(Probe.RANDOM, 1)}
    return trials
