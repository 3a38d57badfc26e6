"""`assert_accurate` on real NumPy, torch and JAX."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from pytest_numgold import assert_accurate, assert_gradients, trace

torch = pytest.importorskip("torch")
F = torch.nn.functional


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def failure(*arguments):
    with pytest.raises(AssertionError) as caught:
        assert_accurate(*arguments)
    return str(caught.value)


def softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def fused(change=lambda y: y):
    return lambda x: change(softmax(x.float())).to(x.dtype)


def scaled(index, factor):
    def change(y):
        y[index] *= factor
        return y

    return change


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_function_as_accurate_as_its_reference_or_more_passes(dtype):
    for function in (softmax, fused(), lambda x: x.softmax(-1)):
        assert_accurate(function, softmax, normal(32, 100, dtype=dtype))
    assert "times the reference's error" in failure(
        lambda x: softmax(x * 1.05), softmax, normal(32, 100, dtype=dtype)
    )


@pytest.mark.parametrize(
    ("change", "place"),
    [
        (scaled(..., 1.003), r"as a factor: it is 1 \+ 0.00\d+ times"),
        (scaled(slice(16, None), 0.8), "in the rows 16-31 along axis 0"),
        (scaled((..., 99), 0.5), "in the rows 99 along axis 1"),
        (scaled((3, 7), 1.5), r"in 1 element: \[3, 7\]\n    worst at \[3, 7\]"),
        (lambda y: y * (1 + normal(32, 100, seed=1) / 20), "error, everywhere"),
        (scaled((3, 7), np.nan), r"NaNs or infinities in other places.*\[3, 7\]"),
        (lambda y: y * (y > 3e-5), "times the reference's error"),
    ],
)
def test_a_failure_says_where_the_error_is(change, place):
    assert re.search(place, failure(fused(change), softmax, normal(32, 100) * 2))


def test_a_sum_in_another_order_passes_and_one_in_fewer_bits_fails():
    x = np.random.default_rng(0).standard_normal((8, 4000), dtype="f4") + 1
    assert_accurate(lambda x: x.cumsum(1)[:, -1], lambda x: x.sum(1), x)
    failure(lambda x: x.astype("f2").cumsum(1)[:, -1].astype(x.dtype), lambda x: x.sum(1), x)


def test_infinities_are_where_the_rounded_exact_result_has_them():
    x = torch.tensor([1.5, 30.0, -np.inf, np.nan], dtype=torch.float16)
    assert_accurate(lambda x: x.float().exp().half(), torch.exp, x)
    assert "NaNs or inf" in failure(lambda x: x.exp().clamp(max=65504), torch.exp, x)


def test_gradients_count_where_an_input_requires_one():
    x = torch.linspace(0, 2, 64)
    pair = lambda x: x - x.mean().detach(), lambda x: x - x.mean()
    assert_accurate(*pair, x)
    assert "the gradient of input 0" in failure(*pair, x.requires_grad_())
    assert "the gradient of input 0" in failure(lambda x: pair[1](x).detach(), pair[1], x)
    assert x.grad is None


def test_modules_keep_their_state_and_their_parameters_get_gradients():
    class Frozen(torch.nn.BatchNorm1d):
        def forward(self, x):
            return F.batch_norm(x, None, None, self.weight.detach(), self.bias, training=True)

    reference, x = torch.nn.BatchNorm1d(8), normal(20, 8, dtype=torch.float32).requires_grad_()
    assert_accurate(torch.nn.BatchNorm1d(8), reference, x)
    assert "the gradient of the parameter weight" in failure(Frozen(8), reference, x)
    assert_accurate(reference.eval(), lambda x: reference(x), x)
    assert (reference.weight.dtype, reference.num_batches_tracked) == (torch.float32, 0)


def test_parameters_with_other_names_are_paired_by_their_numbers():
    class Renamed(torch.nn.Module):
        def __init__(self, layer, share):
            super().__init__()
            self.offset, self.matrix = (
                torch.nn.Parameter(x.detach()) for x in (layer.bias, layer.weight)
            )
            self.share = share

        def forward(self, x):
            matrix = self.matrix * self.share + self.matrix.detach() * (1 - self.share)
            return torch.nn.functional.linear(x, matrix, self.offset)

    reference, x = torch.nn.Linear(8, 8), torch.randn(20, 8, requires_grad=True)
    assert_accurate(Renamed(reference, 1), reference, x)
    assert "the gradient of the parameter weight" in failure(Renamed(reference, 0.5), reference, x)


def test_a_module_that_takes_only_integers_is_varied_by_its_parameters():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 16), torch.nn.LayerNorm(16)).bfloat16()
    assert_accurate(lambda x: model(x), model, torch.arange(9))
    failure(lambda x: model(x) * 1.05, model, torch.arange(9))


def test_a_reference_with_no_float_to_vary_is_measured_by_its_one_run():
    table = normal(64, 100) * 2

    def logs(rows, exp=torch.exp):
        return exp(table[rows]).sum(-1, keepdim=True).log() - table[rows]

    assert_accurate(lambda rows: logs(rows, lambda x: (x / 2).exp() ** 2), logs, torch.arange(64))
    failure(lambda rows: logs(rows) + 0.1, logs, torch.arange(64))


def test_nests_and_inputs_that_are_changed_in_place_count():
    @dataclass
    class State:
        moments: dict

    def step(state, rate=0.1):
        state.moments["m"][0].mul_(1 - rate)

    def state():
        return State({"m": [normal(50)]})

    assert_accurate(step, step, state())
    assert "input 0.moments['m'][0] after" in failure(lambda x: step(x, 0.12), step, state())
    assert_accurate(torch.Tensor.exp_, torch.exp, normal(50))
    assert "was changed by the function" in failure(lambda x: x.exp_() * 1, torch.exp, normal(50))


def test_every_run_draws_the_same_numbers():
    def noisy(x, rate=0.5):
        return F.dropout(x, rate) + torch.randn_like(x) + np.random.rand()

    assert_accurate(noisy, noisy, normal(200))
    failure(lambda x: noisy(x, 0.4), noisy, normal(200))


def test_integers_may_differ_only_as_often_as_the_references_do():
    def levels(x):
        return (x * 37.3).round().to(torch.int16)

    assert_accurate(lambda x: levels(x.float()), levels, normal(999))
    assert "differs from the exact" in failure(lambda x: levels(x) + 1, levels, normal(999))


@pytest.mark.parametrize(
    ("function", "reference", "x", "text"),
    [
        (np.sqrt, np.sqrt, np.arange(3.0), "no floats narrower than float64"),
        (np.sqrt, lambda x: np.sqrt(x, dtype="f4"), np.ones(3, "f4"), "is float32 for float64"),
        (abs, lambda x: x.view("i4").view("f4").reshape(3), np.ones(3, "f4"), "raises ValueError"),
        (lambda x: x / 3 * 3 - x, lambda x: x / 3 * 3 - x, normal(99), "noise is as large"),
        (lambda x: None, lambda x: None, normal(3), "nothing is checked"),
        (lambda x: x.float(), lambda x: x * 1, normal(3), r"is float32\[3\], but bfloat16\[3\]"),
        (lambda x: (x * 1,), lambda x: (x * 1, x * 2), normal(3), r"result\[1\].* is missing"),
    ],
)
def test_what_cannot_be_checked_fails_and_says_why(function, reference, x, text):
    assert re.search(text, failure(function, reference, x))


def test_jax_is_widened_inside_too_and_is_left_as_it_was():
    jax = pytest.importorskip("jax")
    jnp = jax.numpy
    x = jax.random.normal(jax.random.key(0), (16, 64)) + 300

    def reference(x):
        return x.astype(jnp.float32).var(1) + jax.random.normal(jax.random.key(1), (16,))

    def cancelling(x):
        return reference(x) - x.var(1) + ((x * x).mean(1) - x.mean(1) ** 2)

    assert_accurate(jax.jit(reference), reference, x)
    failure(cancelling, reference, x)
    assert (jnp.ones(2) * 0.1).dtype == jax.random.normal(jax.random.key(0)).dtype == jnp.float32
    with pytest.raises(TypeError, match="works only for torch"):
        assert_gradients(jnp.sin, x)
    with trace() as points, pytest.raises(TypeError, match="doesn't work under jit"):
        jax.jit(lambda x: points.add("x", x))(x)


def test_the_recipe_for_fp8_passes_a_right_kernel_and_fails_a_wrong_scale():
    page = (Path(__file__).parents[1] / "docs/tolerances.md").read_text(encoding="utf-8")
    [recipe] = [x for x in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "float8" in x]

    def run(factor):
        def fp8_linear(x, weight):
            x, weight = (y.float().to(torch.float8_e4m3fn).float() for y in (x, weight))
            return (x @ weight.T * factor).bfloat16()

        names = {"fp8_linear": fp8_linear, "torch": torch, "assert_accurate": assert_accurate}
        exec(recipe, names)
        names["test_fp8_linear"]()

    run(1)
    with pytest.raises(AssertionError, match="as a factor"):
        run(1.03)


@pytest.mark.slow
def test_the_summary_and_the_reports_give_each_ratio_by_shape_and_dtype(project):
    project.write("""
        import pytest_numgold
        @pytest.mark.parametrize("dtype", ["float16", "float32"])
        @pytest.mark.parametrize("rows", [8, 30])
        def test_it(rows, dtype):
            x = np.linspace(1, 2, rows * 20, dtype=dtype).reshape(rows, 20)
            def root(x): return np.sqrt(x) + (np.arange(rows) > 19)[:, None].astype(dtype) / 99
            pytest_numgold.assert_accurate(root, np.sqrt, x)
    """)
    table = (
        r"shape +float32 +float16\n.*\[30, 20\] +[\d,]+ failed +[\d.]+ failed\n.*\[8, 20\] +[01]\."
    )
    run = project.run().expect("in the rows 20-29 along axis 0", passed=2, failed=2)
    assert re.search(table, run.text)
    for suffix, text in (("html", "<svg"), ("md", "| [8, 20] | "), ("json", '"ratio": ')):
        project.run(f"--golden-report=r.{suffix}").expect(passed=2, failed=2)
        assert text in (project.root / f"r.{suffix}").read_text().replace("`", "")
