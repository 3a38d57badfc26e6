"""Verdicts on real code, with the probes that each needs run in this process."""

import math

import numpy as np
import pytest
import torch
from scipy.special import log_ndtr, ndtr
from torch.nn import functional as F

from fake_runs import BASE, FakeRuns, two_versions
from pytest_numgold.moved import Ground, Unreached
from pytest_numgold.moves.verdicts import Operand, Question, judge_all
from pytest_numgold.noise.probes import Probe
from pytest_numgold.report.evidence import evidence
from pytest_numgold.rerun.versions import WORKING_TREE
from pytest_numgold.runtime.rounding import can_direct_rounding

pytestmark = pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround")

X = np.random.default_rng(0).random(200) + 0.5
X32 = X.astype("f4")
STEP = 0.1
TAILS = np.array([0.5, 2, 9, 12])


def judged(runs):
    [found] = judge_all(runs, [Question(0, Operand(BASE, "x"), Operand(WORKING_TREE, "x"))])
    return found


def steps(step):
    return X * sum(0.3 for _ in range(int(1 / step)))


def chaos(x):
    for _ in range(200):
        x = 3.9 * x * (1 - x)
    return x


def long_sum(rate, part=slice(64)):
    """Rounding all one way moves this sum a hundred times as far as it really errs."""
    terms = np.float32(rate) * (X32[:64] + (np.arange(20_000, dtype="f4") % 97 / 97)[:, None])
    return np.cumsum(terms, axis=0)[-1, part]


def slope(order):
    """Return a finite difference, whose few large rounding errors may each move it one way only."""
    return (order(X[:9] + 1e-7) - order(X[:9])) / 1e-7


ROUNDING = {
    "regrouped": (lambda: X / 3 + X / 7, lambda: X * (10 / 21)),
    "one step": (lambda: (X * X).sum() / 3, lambda: np.nextafter((X * X).sum() / 3, 0)),
    "more accurate": (lambda: 1 - np.cos(X / 1e4), lambda: 2 * np.sin(X / 2e4) ** 2),
    "a root": (lambda: np.r_[X / 3, np.sin(np.pi)], lambda: np.r_[X / 3, 0]),
    "a root in math": (lambda: np.r_[X / 3, math.sin(math.pi)], lambda: np.r_[X / 3, 0]),
    "a zero gains a residue": (
        lambda: np.r_[X, np.zeros(9)],
        lambda: np.r_[X, (X / 3 * 3.3 - X * 1.1)[:9]],
    ),
    "a residual": (lambda: X / 3 * 3.3 - X * 1.1, lambda: X * 3.3 / 3 - X * 1.1),
    "an exact residual": (lambda: X - X, lambda: X * 3.3 / 3 - X * 1.1),
    "a long sum": (lambda: long_sum(1e-3), lambda: long_sum(3e-3) / np.float32(3)),
    "one long sum": (lambda: long_sum(1e-3, 5), lambda: long_sum(3e-3, 5) / np.float32(3)),
    "a finite difference": (lambda: slope(lambda x: x * x / 3), lambda: slope(lambda x: x / 3 * x)),
    "float32 as a float": (
        lambda: float((X32 / 3).sum()),
        lambda: float(X32.sum() * np.float32(1 / 3)) + 2**-17,
    ),
    "an integer for a float": (lambda: [0.5, 1.0], lambda: [0.5, 1]),
    "the sign of zero": (lambda: 0.0 - np.arange(3.0), lambda: -np.arange(3.0)),
    "real for complex": (lambda: X.astype(complex), lambda: X),
    "masks stay": (
        lambda: np.r_[X / 7, np.nan, -np.inf],
        lambda: np.r_[X * (1 / 7), np.nan, -np.inf],
    ),
}
LESS_ACCURATE = {
    "an offset": (lambda: X / 3, lambda: X / 3 + 1e6 - 1e6),
    "a larger offset": (lambda: X / 3, lambda: X / 3 + 1e10 - 1e10),
    "a cosine": (lambda: 2 * np.sin(X / 2e4) ** 2, lambda: 1 - np.cos(X / 1e4)),
    "math": (lambda: [math.expm1(x / 1e6) for x in X], lambda: [math.exp(x / 1e6) - 1 for x in X]),
    "small ones": (lambda: np.r_[X * 1e9, X / 3], lambda: np.r_[X * 1e9, X / 3 + 1e6 - 1e6]),
    "tails": (lambda: np.exp(-(TAILS**2)), lambda: 1 - (1 - np.exp(-(TAILS**2)))),
}
CHANGED = {
    "a small factor": (lambda: X / 3, lambda: X / 3 * (1 + 1e-12)),
    "a long sum": (lambda: long_sum(9.81e-4), lambda: long_sum(9.82e-4)),
    "one long sum": (lambda: long_sum(9.81e-4, 5), lambda: long_sum(9.83e-4, 5)),
    "a shape that one direction moves": (
        lambda: long_sum(9.81e-4, slice(int(3.2 / STEP / 2))),
        lambda: long_sum(9.82e-4, slice(int(3.2 / STEP / 2))),
    ),
    "small ones": (lambda: np.r_[X * 1e9, X / 1e9], lambda: np.r_[X * 1e9, X / 1.01e9]),
    "one small one": (lambda: np.r_[X * 1e25, 1.4], lambda: np.r_[X * 1e25, 1.67]),
    "zeroed": (lambda: np.array([1e20, 1.5e3]) / 3, lambda: np.array([1e20, 0]) / 3),
    "no longer zero": (lambda: np.array([1e20, 0]) / 3, lambda: np.array([1e20, 1.5e3]) / 3),
    "under a flipped branch": (lambda: steps(0.1), lambda: steps(0.1) * (1 + 1e-9)),
    "narrowed": (lambda: X / 3, lambda: X.astype("f4") / 3),
    "widened": (lambda: X32, lambda: X32.astype(float)),
    "a hash": (lambda: 2**60 + 1, lambda: 2**60 + 2),
    "a large count": (lambda: 2**52, lambda: 2**52 + 1),
    "a NaN": (lambda: X / 3, lambda: np.where(X > 1, np.nan, X / 3)),
    "an infinity": (
        lambda: log_ndtr(np.float32([-20, 0])),
        lambda: np.log(ndtr(np.float32([-20, 0]))),
    ),
    "a shape": (lambda: X / 3, lambda: X[1:] / 3),
    "a count": (lambda: [1, 2], lambda: [1, 3]),
    "an exact number that fits float32": (lambda: 1000000.25, lambda: 1000000.5),
    "a constant": (lambda: 0.51, lambda: 0.52),
    "a tiny constant": (lambda: 0.51e-200, lambda: 0.52e-200),
    "a huge array": (lambda: X * 1e200 / 3, lambda: X * 1e200 / 3.000001),
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(
    ("verdict", "name"),
    [
        *(("rounding", name) for name in ROUNDING),
        *(("less accurate", name) for name in LESS_ACCURATE),
        *(("changed", name) for name in CHANGED),
    ],
)
def test_by_probes(verdict, name):
    table = {"rounding": ROUNDING, "less accurate": LESS_ACCURATE, "changed": CHANGED}[verdict]
    runs = two_versions(*table[name])
    found = judged(runs)
    assert runs.session(0).signature != runs.first_look(BASE, [0])[0].signature
    assert found.verdict.value == verdict, evidence(found)


@pytest.mark.parametrize(
    ("old", "new", "ground", "words"),
    [
        (lambda: X / 3, lambda: X / 3 * (1 + 5e-15), Ground.TOO_NEAR, "too near to tell"),
        (lambda: 0.51, lambda: 0.51 + 1e-15, Ground.TOO_NEAR, "moved by 2.0e-15"),
        (lambda: steps(0.1), lambda: steps(np.nextafter(0.1, 1)), Ground.FLIPPED, "a branch"),
        (lambda: int(1 / STEP), lambda: 9, Ground.FLIPPED, "a branch"),
        (lambda: chaos(X / 2), lambda: chaos(X / 2 + 1e-9), Ground.SATURATED, "too little of it"),
        (lambda: X[: int(1 / STEP)], lambda: X[:9], Ground.UNSTEADY_FORM, "under a probe"),
        (lambda: {"a": 1.5}, lambda: {"b": 1.5}, Ground.NAMES, "the same numbers"),
    ],
)
def test_an_undecided_verdict_says_what_stopped_it(old, new, ground, words):
    found = judged(two_versions(old, new))
    assert (found.verdict.value, found.ground) == ("undecided", ground)
    assert words in evidence(found)


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1 + 2e-16, "rounding"), (1 + 1e-11, "undecided"), (1.001, "changed")]
)
def test_a_noise_of_zero_is_not_trusted_where_no_probe_reaches(factor, verdict):
    moved = X * factor
    found = judged(two_versions(lambda: X, lambda: moved, unreached=[Unreached.XLA]))
    assert found.verdict.value == verdict
    assert ("no probe reaches XLA" in evidence(found)) == (verdict == "undecided")


def test_numpys_float16_is_out_of_the_probes_reach():
    half = X.astype("f2")
    found = judged(two_versions(lambda: half, lambda: half * np.float16(1.1)))
    assert list(found.unreached) == [Unreached.NARROW_TYPES]


@pytest.mark.parametrize("stops", [lambda x: x != 1, lambda x: x > 1])
def test_without_both_directions_nothing_is_rounding(stops):
    def compute(version, test):
        for _ in range(50):
            assert not stops(1 + X[0] * 1e-30) and not stops(1 - X[0] * 1e-30)
        return {"x": X if version is BASE else X * (1 + 1e-14)}

    assert judged(FakeRuns(compute)).ground is Ground.NO_PROBE


def test_other_probes_take_the_place_of_those_that_stop_the_test():
    def compute(version, test):
        rounds_up = 0
        for _ in range(50):
            rounds_up += 1 + X[0] * 1e-30 > 1
        assert rounds_up < 50
        total = 0
        for _ in range(9):
            total += X * 1.01 - X if version is BASE else X * (1.01 - 1)
        return {"x": total}

    assert judged(FakeRuns(compute)).ground is Ground.NOISE


def test_hundreds_of_single_numbers_that_only_round_are_all_called_so():
    def compute(version, test):
        rows = np.random.default_rng(0).standard_normal((300, 40)).tolist()
        order = 1 if version is BASE else -1
        totals = [0.0] * len(rows)
        for number, row in enumerate(rows):
            for term in row[::order]:
                totals[number] += term / 3
        return {str(number): total for number, total in enumerate(totals)}

    names = map(str, range(300))
    questions = [Question(0, Operand(BASE, x), Operand(WORKING_TREE, x)) for x in names]
    assert {x.verdict.value for x in judge_all(FakeRuns(compute), questions)} == {"rounding"}


def layer(activation=F.gelu, dtype=torch.float32, autocast=False):
    def run():
        torch.manual_seed(0)
        linear = torch.nn.Linear(64, 64, dtype=dtype)
        scale = torch.tensor(0.1) * (torch.arange(64) / 7)
        x = F.dropout(torch.randn(32, 64, dtype=dtype)) * scale.to(dtype)
        with torch.autocast("cpu", enabled=autocast):
            return activation(linear(x)).detach().to(dtype)

    return run


def by_erf(x):
    return (x.float() * (1 + torch.erf(x.float() / 2**0.5)) / 2).to(x.dtype)


def of(draw, function):
    def run():
        torch.manual_seed(0)
        return function(draw())

    return run


def normal():
    """Draw in the dtype of a tensor, which a run in float64 has widened."""
    return torch.distributions.Normal(torch.zeros(100), 1.0).rsample()


def double():
    return torch.randn(100, dtype=torch.float64).float()


def rows():
    return torch.randn(256, 64).bfloat16()


IN_FLOAT64 = {
    "by erf": (layer(), layer(by_erf), "rounding"),
    "bfloat16": (
        layer(dtype=torch.bfloat16),
        layer(lambda x: by_erf(x * 3 / 3), torch.bfloat16),
        "rounding",
    ),
    "by tanh": (layer(), layer(lambda x: F.gelu(x, approximate="tanh")), "changed"),
    "a tiny factor": (layer(), layer(lambda x: by_erf(x) * (1 + 1e-9)), "changed"),
    "a factor in bfloat16": (
        layer(dtype=torch.bfloat16),
        layer(lambda x: F.gelu(x * 1.004), torch.bfloat16),
        "changed",
    ),
    "an offset": (layer(), layer(lambda x: F.gelu(x + 1000 - 1000)), "less accurate"),
    "autocast": (layer(), layer(autocast=True), "less accurate"),
    "a sum in bfloat16": (of(rows, lambda x: x.sum(0)), of(rows, sum), "less accurate"),
    "small ones": (
        of(normal, lambda x: torch.cat([x * 1e9, x / 3])),
        of(normal, lambda x: torch.cat([x * 1e9, x / 3 + 1e4 - 1e4])),
        "less accurate",
    ),
    "a bug after a draw": (of(normal, lambda x: x / 7), of(normal, lambda x: x / 9), "changed"),
    "cancellation after a draw": (
        of(normal, lambda x: (x / 1e5).expm1()),
        of(normal, lambda x: (x / 1e5).exp() - 1),
        "less accurate",
    ),
    "a draw in float64": (
        of(double, lambda x: x / 7),
        of(double, lambda x: x * (1 / 7 + 1e-8)),
        "changed",
    ),
    "one number": (
        of(normal, lambda x: x[0] / 3),
        of(normal, lambda x: x[0] / 3 + 1e4 - 1e4),
        "less accurate",
    ),
    "a float64 result": (
        of(normal, lambda x: (x / 7).double() / 3),
        of(normal, lambda x: (x * (1 / 7 + 1e-8)).double() / 3),
        "changed",
    ),
}


@pytest.mark.parametrize("name", IN_FLOAT64)
def test_by_float64(name):
    old, new, verdict = IN_FLOAT64[name]
    found = judged(two_versions(old, new, has_torch=True))
    assert (found.verdict.value, found.ground) == (verdict, Ground.FLOAT64), evidence(found)


@torch.library.custom_op("numgold_tests::squares", mutates_args=())
def squares(x: torch.Tensor, block: int) -> torch.Tensor:
    terms = np.square(x.numpy(), dtype="f4").reshape(len(x), -1, block)
    return torch.from_numpy(terms.sum(1).sum(1)).to(x.dtype)


def through_an_address(x, block):
    out = x.new_empty(len(x))
    out.data_ptr()
    out.numpy()[:] = np.square(x.numpy(), dtype="f4").reshape(len(x), -1, block).sum(1).sum(1)
    return out


@pytest.mark.parametrize("kernel", [squares, through_an_address])
@pytest.mark.parametrize(("count", "verdict"), [(512, "rounding"), (511, "changed")])
def test_a_kernel_that_float64_does_not_reach_is_judged_by_the_noise(kernel, count, verdict):
    def norm(block, count):
        return of(lambda: torch.randn(32, 512), lambda x: x.T * (kernel(x, block) / count).rsqrt())

    assert (
        judged(two_versions(norm(64, 512), norm(256, count), has_torch=True)).verdict.value
        == verdict
    )


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("x / jnp.sqrt(7.0)", "jax.jit(lambda y: y * 7.0**-0.5)(x)", "rounding"),
        (
            "jax.jit(lambda y: y @ y.T / 7)(np.linspace(1, 2, 256, dtype='f').reshape(16, 16))",
            "jax.jit(lambda y: y / 7 @ y.T)(np.linspace(1, 2, 256, dtype='f').reshape(16, 16))",
            "rounding",
        ),
        ("x * (1 - 1e-5)", "x * 1.0", "changed"),
        ("(x.astype('bfloat16') / 3).sum(0)", "x.astype('bfloat16').sum(0) / 3", "rounding"),
        ("x.astype('bfloat16') / 3", "x.astype('bfloat16') / 3.01", "changed"),
        ("jnp.expm1(x / 1e4)", "jnp.exp(x / 1e4) - 1", "less accurate"),
    ],
)
def test_jax_is_judged_in_float64_with_the_same_draws(old, new, verdict):
    jax = pytest.importorskip("jax")

    def version(text):
        names = {"jax": jax, "jnp": jax.numpy, "np": np}
        return lambda: eval(text, names | {"x": jax.random.normal(jax.random.key(0), (16, 64))})

    found = judged(two_versions(version(old), version(new), has_torch=True))
    assert (found.verdict.value, found.ground) == (verdict, Ground.FLOAT64), evidence(found)


def test_a_few_numbers_whose_error_grew_a_little_are_undecided():
    old, new = (
        of(lambda: torch.full((3,), 1.0), x) for x in (lambda x: x / 3, lambda x: x / 3 + 16 - 16)
    )
    assert judged(two_versions(old, new, has_torch=True)).ground is Ground.FEW_ELEMENTS


def test_a_chaotic_result_is_undecided_in_float64_too():
    old, new = (of(lambda: torch.rand(50), x) for x in (chaos, lambda x: chaos(x * 3 / 3.0000001)))
    assert judged(two_versions(old, new, has_torch=True)).ground is Ground.SATURATED


def test_float32_constants_in_a_float64_result_are_no_rounding():
    def scaled(dtype):
        return torch.from_numpy(X).view(-1, 2) * torch.tensor([0.299, 0.587], dtype=dtype).double()

    runs = two_versions(lambda: scaled(torch.double), lambda: scaled(torch.float), has_torch=True)
    assert judged(runs).verdict.value == "less accurate"


def test_what_numpy_computed_in_float32_is_left_to_the_probes():
    sides = [lambda n=n: torch.from_numpy(X32 / n * n - 0.99 * X32) for n in (3, 7)]
    found = judged(two_versions(*sides, has_torch=True))
    assert (found.verdict.value, found.ground) == ("rounding", Ground.NOISE)


@pytest.mark.parametrize(("factor", "verdict"), [(7, "undecided"), (7.01, "changed")])
def test_other_rounded_inputs_make_float64_no_evidence(factor, verdict):
    old, new = (lambda n=n: torch.from_numpy(X32 / 7 * n / 3).exp() for n in (7.0000005, factor))
    assert judged(two_versions(old, new, has_torch=True)).verdict.value == verdict


@pytest.mark.parametrize(
    ("sides", "has_torch", "probes"),
    [
        (CHANGED["narrowed"], False, set()),
        (ROUNDING["regrouped"], False, set()),
        (CHANGED["a small factor"], True, {Probe.DOWN, Probe.UP}),
        (IN_FLOAT64["by erf"][:2], True, {Probe.FLOAT64}),
    ],
)
def test_only_the_probes_that_are_needed_run(sides, has_torch, probes):
    judged(runs := two_versions(*sides, has_torch=has_torch))
    assert runs.probes == probes
    assert len(runs.children) == 2 + 2 * len(probes)
