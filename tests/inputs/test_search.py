"""Which edits differ on other inputs, and which of those inputs are near."""

import sys

import pytest

from pytest_numgold.moved import Obstacle, Verdict

X = "np.linspace(0.5, 4, 12).reshape(3, 4)"
ROW = "np.linspace(0.5, 4, 9)"
TORCH = "import torch\n"
T = f"torch.tensor({X}, dtype=torch.float32)"
JAX = "import jax.numpy as jnp\n"
PANDAS = "import pandas as pd\n"
SERIES = f"pd.Series({ROW}, pd.date_range('2020', periods=9, tz='Europe/Paris'))"
MODEL = """class Model:
    def __init__(self, x): self.x, self.rate = x, 0.5
    def top(self): return np.nanmax(self.x) * self.rate"""

# Each has the source, its old and its new text, the test, and the variety that shows it.
NEAR = {
    "integers": (
        "def f(x):\n  y = np.zeros(x.shape)\n  y[:] = x / 8\n  return y",
        "zeros(x.shape)",
        "zeros_like(x)",
        f"f({X})",
        "integers",
    ),
    "two integers": (
        "def f(a, b): return a ** -b",
        "a ** -b",
        "np.power(a, -b)",
        "f(1.5, 2.5), f(3.5, 1.5)",
        "integers",
    ),
    "layout": (
        "def f(x):\n  y = x.copy()\n  y.ravel()[::2] *= 2\n  return y",
        "x.copy()",
        "np.array(x)",
        f"f({X})",
        "layout",
    ),
    "nan": ("def f(x): return np.nanmax(x, axis=0)", "nanmax", "max", f"f({X})", "nan"),
    "nan in a grid": ("def f(x): return np.nanmean(x)", "nanmean", "mean", f"f({ROW})", "nan"),
    "threshold": ("def f(x): return np.where(x > 2.2, x**2, x)", "2.2", "2.21", f"f({X})", "drawn"),
    "between scalars": (
        "def f(x): return x if x < 4 else 2 * x",
        "< 4",
        "< 4.5",
        "f(1.0), f(9.0)",
        "drawn",
    ),
    "beyond the samples": (
        "def f(x): return x if x < 69.2 else 0.0",
        "69.2",
        "69.7",
        "[f(x + 0.0) for x in range(72)]",
        "drawn",
    ),
    "order": ("def f(x): return x / x.max()", "x.max()", "x[-1]", f"f({ROW})", "shuffled"),
    "uneven grid": (
        "def f(x): return np.diff(x).max()",
        "np.diff(x).max()",
        "np.diff(x).mean()",
        f"f({ROW} / 9)",
        "drawn",
    ),
    "argument": (
        "def f(x): return np.sort(x.copy(), axis=0)[1]",
        "np.sort(x.copy(), axis=0)",
        "(x.sort(axis=0) or x)",
        f"f({X})",
        "nan",
    ),
    "raises": (
        "def f(x): return x + 0.5",
        "x + 0.5",
        "x.copy().__iadd__(0.5)",
        f"f({X})",
        "integers",
    ),
    "list": (
        "def f(x): return [y / 2 for y in x]",
        "y / 2",
        "y // 2",
        "f([2.0, 4.0, 8.0])",
        "drawn",
    ),
    "dict": (
        "def f(o): return np.nansum(o['a'][0])",
        "nansum",
        "sum",
        f"f({{'a': ({X},)}})",
        "nan",
    ),
    "self": (MODEL, "nanmax", "max", f"Model({X}).top()", "nan"),
    "constructor": (MODEL, "x, 0.5", "np.nan_to_num(x) + 0 * x.sum(), 0.5", f"Model({X})", "nan"),
    "property": (
        MODEL.replace("    def top", "    @property\n    def top"),
        "nanmax",
        "max",
        f"Model({X}).top",
        "nan",
    ),
    "class method": (
        "class A:\n  @classmethod\n  def f(cls, x): return np.nansum(x)",
        "nansum",
        "sum",
        f"A.f({X})",
        "nan",
    ),
    "generator": (
        "def f(*x):\n  yield np.nansum(x[1])\n  yield 1.0",
        "nansum",
        "sum",
        f"list(f(1, {X}))",
        "nan",
    ),
    "sentinel": (
        "NO = object()\ndef f(x, y=NO): return np.nansum(x) if y is NO else y + 1",
        "nansum",
        "sum",
        f"f({X})",
        "nan",
    ),
    "text": (
        "def f(x): return 'slow' if x < 4 else 'fast'",
        "< 4",
        "< 5",
        "f(1.0), f(9.0)",
        "drawn",
    ),
    "none": (
        "def f(x): return x if x != 2 else 2.0",
        "else 2.0",
        "else None",
        "f(1.5), f(2.5)",
        "integers",
    ),
    "shape": ("def f(x): return np.sort(x)", "sort", "unique", f"f({ROW})", "integers"),
    "masked": (
        "def f(x): return np.nansum(x.data)",
        "nansum",
        "sum",
        f"f(np.ma.masked_less({X}, 1))",
        "nan",
    ),
    "complex": ("def f(x): return np.nansum(x)", "nansum", "sum", f"f({X} * (1 + 2j))", "nan"),
    "series": (
        PANDAS + "def f(x): return x.mean()",
        "x.mean()",
        "x.to_numpy().mean()",
        f"f({SERIES})",
        "nan",
    ),
    "frame": (
        PANDAS + "def f(x): return x / x.b.sum()",
        "x.b.sum()",
        "sum(x.b)",
        f"f(pd.DataFrame({{'a': 1, 'b': {SERIES}}}))",
        "nan",
    ),
    "xarray": (
        "import xarray\ndef f(x): return x.sum('dim_0')",
        "'dim_0'",
        "'dim_0', skipna=False",
        f"f(xarray.DataArray({X}))",
        "nan",
    ),
    "dataset": (
        "import xarray\ndef f(x): return x.a.sum()",
        "sum()",
        "sum(skipna=False)",
        f"f(xarray.DataArray({X}).to_dataset(name='a'))",
        "nan",
    ),
    "view": (
        TORCH + "def f(x): return x.reshape(-1) * 2",
        "x.reshape",
        "x.view",
        f"f({T})",
        "layout",
    ),
    "gradient": (
        TORCH + "def f(x): return torch.where((x - 2.25).abs() < 0.1, x * 1, x)",
        "x * 1",
        "x.detach()",
        f"f({T}.requires_grad_())",
        "drawn",
    ),
    "stored gradient": (
        TORCH + "def f(p): p.data -= p.grad.nan_to_num()",
        ".nan_to_num()",
        "",
        f"p = {T}.requires_grad_(); p.grad = {T} / 3; f(p)",
        "nan",
    ),
    "bfloat16": (
        TORCH + "def f(x): return x.nansum(0)",
        "nansum",
        "sum",
        f"f({T}.bfloat16())",
        "nan",
    ),
    "jit": (
        "import jax\n" + JAX + "@jax.jit\ndef f(x, y=2.0): return jnp.nansum(x) * y",
        "nansum",
        "sum",
        f"f(jnp.array({X}))",
        "nan",
    ),
    "jax": (
        JAX + "def f(x): return jnp.where(x > 2.2, x * 1.001, x)",
        "2.2",
        "2.35",
        f"f(jnp.array({X}))",
        "drawn",
    ),
}
FAR = {
    "negated": ("def f(x): return max(x, 0.0) ** 2", "max(x, 0.0)", "x", "f(1.5), f(3.0)"),
    "zero": ("def f(x): return 1 / x if x else 0.0", " if x else 0.0", "", "f(1.5), f(3.0)"),
    "large": (
        "def f(x): return np.logaddexp(0, x)",
        "np.logaddexp(0, x)",
        "np.log1p(np.exp(x))",
        "f(9.5)",
    ),
    "boundary": ("def f(x): return 1.0 if x > 2.5 else 2.0", ">", ">=", "f(1.0), f(2.9)"),
    "unsorted grid": (
        "def f(x): return np.abs(np.diff(x)) * 2.0",
        "np.abs(np.diff(x))",
        "np.diff(x)",
        f"f({ROW} ** 2)",
    ),
    "symmetric": (
        "def f(x): return x @ [1, 2]",
        "x @ [1, 2]",
        "[1, 2] @ x",
        "f(np.array([[2.5, 1], [1, 3]]))",
    ),
    "unit norm": (
        "def f(x): return x / np.linalg.norm(x)",
        " / np.linalg.norm(x)",
        " * 1",
        "f(np.array([0.6, 0, 0.8]))",
    ),
    "low and high": (
        "def f(a, b): return abs(b - a)",
        "abs(b - a)",
        "b - a",
        "f(1.0, 2.0), f(3.0, 7.0)",
    ),
    "mask": (
        "def f(x): return np.where(x > 0, 2.0, 0)",
        "np.where(x > 0, 2.0, 0)",
        "x * 2.0",
        "f(np.array([0.0, 1, 1]))",
    ),
}
QUIET = {
    "factored": ("def f(x): return (x**2 - 1) / 3", "(x**2 - 1)", "(x - 1) * (x + 1)", f"f({X})"),
    "expanded": (
        "def f(x): return (x - 1.1) * (x + 1.1)",
        "(x - 1.1) * (x + 1.1)",
        "x * x - 1.1 * 1.1",
        "f(0.7), f(1.9)",
    ),
    "many near a root": (
        "def f(x): return (x - 1.1) * (x + 1.1)",
        "(x - 1.1) * (x + 1.1)",
        "x * x - 1.1 * 1.1",
        "f(np.linspace(0, 2, 999, dtype='f'))",
    ),
    "residual": ("def f(x): return x / 3 * 3 - x", "x / 3 * 3", "x * (1 / 3) * 3", f"f({X})"),
    "wider domain": ("def f(x): return 1 / x", "1 / x", "1 / x if x else np.inf", "f(2.0)"),
    "fewer NaNs": ("def f(x): return np.max(x, axis=0)", "max", "nanmax", f"f({X})"),
    "validation": ("def f(x): return x**0.5", "x**0.5", "math.sqrt(x)", "f(2.0), f(3.0)"),
    "solve": (
        "def f(a): return np.linalg.inv(a) @ [1, 2, 3]",
        "inv(a) @ [1, 2, 3]",
        "solve(a, [1, 2, 3])",
        f"f({X}[:, :3] + np.eye(3))",
    ),
    "length": (
        "def f(x, n): return x.sum() / n",
        "/ n",
        "/ len(x)",
        "f(np.ones(3) / 3, 3), f(np.ones(7), 7)",
    ),
    "flags": (
        "def f(x, a, b, c): return x + (a and b and len(c) == 1)",
        "(a and b and len(c) == 1)",
        "1",
        "f(2.0, True, 1, 'a')",
    ),
    "draws": (
        "def f(x): return x * np.random.rand()",
        "x * np.random.rand()",
        "np.random.rand() * x",
        "f(2.0)",
    ),
    "timing": (
        "import time\ndef f(x): return x / 2, time.perf_counter()",
        "/ 2",
        "* 0.5",
        "f(2.0)",
    ),
    "norm": (
        TORCH + "def f(x): return x / x.square().sum(1, True).sqrt()",
        "/ x.square().sum(1, True).sqrt()",
        "* x.square().sum(1, True).rsqrt()",
        f"f({T}.requires_grad_())",
    ),
    "in 16 bits": (
        TORCH + "def f(x): return x / 3 - x / 7",
        "x / 3 - x / 7",
        "x * (4 / 21)",
        f"f({T}.bfloat16())",
    ),
    "in XLA": (
        JAX + "def f(x): return x - jnp.log(jnp.exp(x))",
        "jnp.log(jnp.exp(x))",
        "jnp.log2(jnp.exp2(x)) + (x + 9 - 9 - x) * 0",
        f"f(jnp.array({X}) / 9)",
    ),
}


@pytest.mark.parametrize(("source", "old", "new", "test", "variety"), NEAR.values(), ids=NEAR)
def test_a_near_difference_comes_with_a_test_that_only_the_old_version_passes(
    versions, source, old, new, test, variety
):
    both = versions(source, old, new)
    found = both.search(test).found
    assert found.is_near
    assert variety in {x.value for x in found.varieties.values()}
    assert [both.passes(side, found.snippet.test) for side in (0, 1)] == [True, False]


@pytest.mark.parametrize(("source", "old", "new", "test"), FAR.values(), ids=FAR)
def test_a_difference_outside_what_the_tests_have_in_common_is_far(
    versions, source, old, new, test
):
    both = versions(source, old, new)
    found = both.search(test).found
    assert not found.is_near, found
    assert [both.passes(side, found.snippet.test) for side in (0, 1)] == [True, False]


@pytest.mark.parametrize(("source", "old", "new", "test"), QUIET.values(), ids=QUIET)
def test_a_right_rewrite_differs_on_no_input(versions, source, old, new, test):
    search = versions(source, old, new).search(test)
    assert (search.found, search.obstacle) == (None, None)
    assert search.calls > 3


def test_the_call_is_the_simplest_and_always_the_same(versions):
    both = versions("def f(x, y=2.0): return np.nansum(x) * y", "nansum", "sum")
    first, second = (both.search("f(np.linspace(1, 2, 999) ** 2)").found for _ in range(2))
    assert first.snippet == second.snippet
    assert first.snippet.call == "f(np.array([2.0, float('nan')]))"
    assert (first.judgement.example.old, first.judgement.example.new) == (4, "nan")


def test_a_loss_of_digits_is_less_accurate(versions):
    both = versions("def f(x): return np.log1p(x / 1e6)", "log1p(", "log(1 + ")
    found = both.search("f(9e4), f(1e-3 * 0), f(2e5)").found
    assert found.judgement.verdict is Verdict.LESS_ACCURATE


def test_inputs_that_reach_a_changed_line_are_varied_further(versions):
    source = "def f(a, b):\n  if 4.2 < a < 4.3:\n    return max(b, 0.0)\n  return a"
    search = versions(source, "max(b, 0.0)", "b").search("f(1.0, 1.0), f(9.0, 2.0)", unreached={5})
    assert search.has_reached
    assert set(search.found.varieties) == {"a", "b"}


def test_the_callers_of_a_helper_decide_the_form_of_its_arguments(versions):
    both = versions("def _f(x): return np.nansum(x)", "nansum", "sum")
    assert not both.search(f"_f({X})", is_helper=True).found.is_near


def test_attributes_that_only_one_version_reads_may_be_derived_from_the_others(versions):
    source = """class A:
        def __init__(self, x): self.x, self.y = x, x * 2
        def f(self): return self.x * 2"""
    both, test = versions(source, "self.x * 2", "self.y"), "A(1.0).f(), A(1.9).f()"
    assert both.search(test).found.is_near
    assert not both.search(test, rewired={"x", "y"}).found.is_near


def test_an_integer_grows_by_a_small_factor_at_most(versions):
    both = versions(
        "SEEN = []\ndef f(n):\n  SEEN.append(n)\n  return n * 1000", "n * 1000", "1000 * n"
    )
    assert both.search("f(5), f(7)").found is None
    assert (min(both.modules[0].SEEN), max(both.modules[0].SEEN)) == (-7, 28)


@pytest.mark.parametrize(
    ("source", "test", "obstacle"),
    [
        ("def f(x): return len(x * 2) > 0", "f('a')", Obstacle.NO_NUMBERS),
        ("def f(x): return {1.7: 0.0}[x] * 2", "f(1.7)", Obstacle.NO_RESULT),
        ("def f(x): print(x * 2)", "f(1.5)", Obstacle.NO_NUMBERS),
        ("LEFT = [1]\ndef f(x): return LEFT.pop() * 2", "f(1.5)", Obstacle.NO_REPEAT),
        (
            "import os\ndef f(x): return os.kill(os.getpid(), 0) or x * 2",
            "f(1.5)",
            Obstacle.OUTSIDE,
        ),
        ("def f(x): return x * 2", "f(1.5)", Obstacle.DIFFERS),
    ],
)
def test_a_function_that_cannot_be_tried_says_why(versions, source, test, obstacle):
    search = versions(source, "* 2", "* 3").search(test)
    assert (search.found, search.obstacle, search.calls) == (None, obstacle, 0)


@pytest.mark.parametrize(
    ("argument", "obstacle"),
    [("(y for y in [])", Obstacle.NO_COPY), ("np.zeros(10**6)", Obstacle.TOO_LARGE)],
)
def test_an_argument_that_cannot_be_copied_is_named(versions, argument, obstacle):
    _, samples = versions("def f(a, b): return a * 2", "2", "2.0").samples(0, f"f(1.5, {argument})")
    assert (samples.kept, samples.obstacle) == ({}, (obstacle, "b"))


def test_a_probe_that_the_function_rejects_hides_no_difference(versions):
    source = "def f(x):\n  assert 1 + 1e-30 * x - 1 == 0\n  return x if x < 4 else 2 * x"
    assert versions(source, "< 4", "< 4.5").search("f(1.0), f(9.0)").found.is_near


def test_a_gradient_that_no_test_asks_for_is_compared_on_their_own_inputs(versions):
    both = versions(TORCH + "def f(x, g): return x * g * g", "g * g", "g")
    found = both.search(f"f({T}, torch.ones(4, requires_grad=True))").found
    assert (found.is_near, found.varieties) == (True, {})
    assert [both.passes(side, found.snippet.test) for side in (0, 1)] == [True, False]


def test_the_gradient_of_a_nan_does_not_count(versions):
    both = versions(TORCH + "def f(x): return x.clamp(min=-1e9) * 2", "clamp(min=-1e9)", "add(0)")
    found = both.search(f"f({T}.requires_grad_())").found
    assert not (found and found.is_near)


def test_the_state_of_an_optimiser_counts(versions):
    source = TORCH + "def f(o, p, x): o.state[p]['m'] = p.data * max(x, 0.0)"
    test = f"p = {T}.requires_grad_(); f(torch.optim.SGD([p]), p, 2.5)"
    assert ".state" in versions(source, "max(x, 0.0)", "x").search(test).found.judgement.path


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on open files")
@pytest.mark.parametrize("when", ["True", "step != 10"])
def test_compiled_code_writes_no_file_that_a_number_names(versions, tmp_path, when):
    (tmp_path / "0.pt").write_text("mine")
    source = f"""{TORCH}
def f(x, step, folder):
    open(folder + "/0.pt").close()
    if {when}:
        torch.save(torch.tensor(x), f"{{folder}}/{{step}}.pt")
    return x * 2"""
    search = versions(source, "x * 2", "x + x").search(f"f(1.5, 10, {str(tmp_path)!r})")
    assert search.found is None and bool(search.calls) != bool(search.obstacle)
    assert {x.name for x in tmp_path.glob("*.pt")} <= {"0.pt", "10.pt"}
    assert (tmp_path / "0.pt").read_text() == "mine"
