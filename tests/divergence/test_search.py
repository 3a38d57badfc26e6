"""Each kind of fault, planted in the middle of a model, gets its own line and no other."""

import contextlib
import inspect
import re
import sys
import time
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

from pytest_numgold import assert_batch_invariant, assert_reproducible, thread_width
from pytest_numgold.compare.findings import Fault
from pytest_numgold.divergence import precision
from pytest_numgold.divergence.instruments import Replaying, Spooling
from pytest_numgold.divergence.search import explain
from support import normal

pytestmark = pytest.mark.filterwarnings("ignore:.*didn't reach")
X, TERMS = torch.from_numpy(normal(4, 8)), torch.from_numpy(normal(10**6))
PLACES = torch.arange(len(TERMS)) % 8


class Middle(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return self.fault(x)


def model_with(fault, dtype=torch.float32):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 8), Middle(fault), nn.Linear(8, 8)).to(dtype)


def planted_line(function):
    lines, start = inspect.getsourcelines(function)
    return start + next(i for i, line in enumerate(lines) if "# planted" in line)


def message_of(check, *arguments, **options):
    with pytest.raises(AssertionError) as failure:
        check(*arguments, **options)
    return str(failure.value)


def blamed(message):
    return {int(line) for line in re.findall(r"test_search\.py:(\d+)", message)}


def explained(function, widths=(1, 8)):
    def run(watch, width, number):
        with thread_width(width):
            return watch.run(function)

    return explain(run, widths, thorough=True)


def long_sums(x):
    totals = torch.stack([TERMS[start:].sum() for start in range(8)])  # planted
    return x + totals


def race(x):
    totals = torch.zeros(8).index_put_((PLACES,), TERMS, accumulate=True)  # planted
    return x + totals


def unseeded(x):
    noise = torch.rand(8)  # planted
    return x + noise


def in_numpy(x):
    values = x.detach().numpy().copy()
    np.add(values, np.random.default_rng().random(8), out=values, casting="unsafe")  # planted
    return torch.from_numpy(values)


def test_an_operator_that_depends_on_the_width():
    model = model_with(long_sums)
    message = message_of(assert_reproducible, lambda: model(X), bitwise_across_widths=True)
    assert blamed(message) == {planted_line(long_sums)}
    assert re.search(
        r"aten.sum \(float32 \[\d+\]\) depends on the thread width: "
        r"at widths 1 and 8, in \d of 8 calls, by up to",
        message,
    )
    assert "in module 1" in message and "# planted" in message and "eterministic" not in message


def test_a_race_gets_the_cure_that_worked():
    model = model_with(race)
    message = message_of(assert_reproducible, lambda: model(X), widths=[8], repeats=300)
    assert blamed(message) == {planted_line(race)}
    assert "aten.index_put_" in message and "tried and worked: deterministic()" in message


def test_a_backward_operator_gets_its_forward_line():
    def broadcast(x):
        outputs = []
        for start in range(8):
            wide = x[0, start].expand(len(TERMS) - start)  # planted
            outputs.append((wide, TERMS[start:]))
        return outputs

    weights = X.clone().requires_grad_()
    found = explained(lambda: torch.autograd.backward(*zip(*broadcast(weights), strict=True)))
    [finding] = found.findings
    assert (finding.fault, finding.operator) == (Fault.WIDTH, "aten.sum")
    assert (finding.site.line.number, finding.site.backward) == (planted_line(broadcast), True)


def test_random_numbers_get_their_cure_and_generators_are_left_alone():
    model = model_with(unseeded)
    with torch.random.fork_rng(devices=[]):
        model(X), model(X)
        after_two_runs = torch.get_rng_state()
    message = message_of(assert_reproducible, lambda: model(X))
    assert blamed(message) == {planted_line(unseeded)}
    assert "aten.rand" in message and "enter deterministic() inside the function" in message
    assert torch.get_rng_state().equal(after_two_runs)


def test_a_fault_outside_torch_gets_its_line_and_no_false_cure():
    model = model_with(in_numpy)
    message = message_of(assert_reproducible, lambda: model(X))
    assert f"test_search.py:{planted_line(in_numpy)} is the first line whose result" in message
    assert re.search(
        r"addmm.* first operator to receive different inputs.*\n.*in module 2", message
    )
    assert "the difference arises outside them" in message and "eterministic" not in message


def test_lines_pass_over_clocks_and_unset_memory():
    class Solver:
        def step(self, row):
            began = time.perf_counter()
            self.state[row] = np.arange(3.0)
            took = time.perf_counter() - began
            share = took / 2
            if row == 2:
                self.state[1] += 1e-9 * torch.get_num_threads()  # planted
            return share and None

    def solve():
        np.full(9, np.random.default_rng().random()).sum()
        solver = Solver()
        solver.state = np.empty((3, 3))
        for row in range(3):
            solver.step(row)
        return solver.state

    message = message_of(assert_reproducible, solve)
    assert blamed(message) == {planted_line(Solver.step)} and "between widths 1 and 8" in message


def test_jax_lines():
    jnp = pytest.importorskip("jax.numpy")

    def run():
        x = jnp.arange(4.0)
        y = x * np.random.default_rng().random()  # planted
        return jnp.tanh(y)

    assert blamed(message_of(assert_reproducible, run)) == {planted_line(run)}


def overflow(x):
    squares = (x * 1000) ** 2  # planted
    return x + squares.clamp(max=1)


def underflow(x):
    tiny = x * 1e-9  # planted
    return x + tiny


def cancellation(x):
    shifted = x + 300
    return shifted - 300  # planted


@torch.library.custom_op("numgold_tests::ratio", mutates_args=())
def ratio(x: torch.Tensor) -> torch.Tensor:
    return (x * 1e4) ** 2 / (x * 1e4) ** 2


def not_a_number(x):
    ones = ratio(x)  # planted
    return x * ones.nan_to_num(1)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (overflow, Fault.OVERFLOW),
        (underflow, Fault.UNDERFLOW),
        (cancellation, Fault.DIGITS),
        (not_a_number, Fault.NAN),
    ],
)
def test_faults_of_16_bits(fault, kind):
    with torch.no_grad():
        narrow, wide = model_with(fault, torch.float16), model_with(fault)
        [finding] = explained(lambda: narrow(X.half())).findings
        assert explained(lambda: wide(X)).findings == []
    assert (finding.fault, finding.dtype, finding.site.module) == (kind, "float16", "1")
    assert finding.site.line.number == planted_line(fault)


def test_an_operator_that_differs_on_a_faked_gpu(monkeypatch):
    def coarse_tanh(x):
        return x.tanh()  # planted

    real = precision.on_the_cpu
    monkeypatch.setattr(precision, "is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(
        precision, "on_the_cpu", lambda x: [real(x)[0] * (1.001 if x.name == "tanh" else 1 + 1e-7)]
    )
    [finding] = explained(lambda: model_with(coarse_tanh)(X)).findings
    assert (finding.fault, finding.site.line.number) == (Fault.DEVICE, planted_line(coarse_tanh))


def test_compiled_code_falls_back_to_lines():
    if not hasattr(torch.compiler, "set_stance"):
        pytest.skip("needs torch 2.6")

    def noisy_backend(graph, inputs):
        return lambda *args: [x + np.random.default_rng().random() for x in graph(*args)]

    compiled = torch.compile(lambda x: x.sin() + 1, backend=noisy_backend)

    def run():
        x = X * 2
        y = compiled(x)  # planted
        return y * 2

    message = message_of(assert_reproducible, run)
    assert blamed(message) == {planted_line(run)} and "graphs of torch.compile" in message
    assert not run().equal(run())


def training_step():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout())
    optimiser = torch.optim.Adam(model.parameters())
    (model(X).sum() * TERMS.sum()).backward()
    optimiser.step()
    return [*model.state_dict().values(), torch.rand(3)]


@pytest.mark.parametrize("kind", ["replay", "digests"])
def test_observing_changes_no_bit(kind, tmp_path):
    watch = (
        Replaying([1, 8], thorough=True)
        if kind == "replay"
        else Spooling(tmp_path / "a", operators=True)
    )
    watched, tracer = [], sys.gettrace()
    with torch.random.fork_rng(devices=[]), thread_width(1):
        plain = training_step()
        watch.run(lambda: watched.extend(training_step()))
        assert torch.get_num_threads() == 1
    assert len(watched) == len(plain) and all(map(torch.equal, watched, plain))
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("kind", ["replay", "digests"])
@pytest.mark.slow
@pytest.mark.thorough
def test_memory_does_not_grow_with_the_operators(kind, tmp_path):
    def peak(steps):
        def run():
            x = X
            for _ in range(steps):
                x = x.sin()

        watch = (
            Replaying([1], thorough=False)
            if kind == "replay"
            else Spooling(tmp_path / str(steps), operators=True)
        )
        tracemalloc.start()
        try:
            watch.run(run)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(300)
    assert peak(3000) < few + 100_000


def centred(x):
    mean = x.mean(0, keepdim=True)  # planted
    return x - mean


def test_a_row_that_depends_on_its_batch():
    def model(x):
        return centred(x.sin()).cos()

    message = message_of(assert_batch_invariant, model, X)
    assert "row 0 alone differs from row 0 of 4" in message and "aten.mean" in message
    assert blamed(message) == {planted_line(centred)} and "ulp" in message.partition("aten")[2]


def test_a_batch_in_numpy_gets_its_line():
    def scaled(x):
        doubled = x * 2
        peak = np.abs(doubled).max()  # planted
        return doubled / peak

    assert blamed(message_of(assert_batch_invariant, scaled, X.numpy())) == {planted_line(scaled)}


def test_batches_of_every_form_that_pass():
    def rows(pair, names, factor):
        pair["x"].mul_(factor)
        return {"merged": pair["x"].reshape(-1, 2), "each": list(pair["x"]), "names": names}

    assert_batch_invariant(rows, {"x": X, "y": X.numpy()}, list("abcd"), 2)
    assert X.equal(torch.from_numpy(normal(4, 8)))


@pytest.mark.parametrize(
    ("fn", "inputs", "words"),
    [
        (torch.sum, [X], "no rows for each input"),
        (torch.sin, [X[:1]], "at least 2"),
        (torch.matmul, [X, X.T], r"have \[4, 8\]"),
        (lambda x: "done", [X], "nothing would be checked"),
    ],
)
def test_a_batch_check_that_could_not_fail_is_refused(fn, inputs, words):
    with pytest.raises(ValueError, match=words):
        assert_batch_invariant(fn, *inputs)


def drop_empty(array):
    return array


class Holder:
    def __init__(self, array):
        self.array = array

    @property
    def alias(self):
        return self.array

    @alias.setter
    def alias(self, value):
        pass


def test_following_lines_leaves_the_data_alone():
    data, tensor = np.arange(1.0, 5.0), torch.ones(4)

    def compute():
        empty, holder, rows = drop_empty, Holder(data), [data, None]
        x = drop_empty(data)
        x = empty(data)
        holder.alias = np.empty(4)
        rows[1] = np.empty(4)
        _ = torch.empty(4, out=tensor)
        with contextlib.suppress(ValueError):
            x = np.empty(-1)
        return x * np.random.default_rng().random()

    with pytest.raises(AssertionError, match="first line whose result differs"):
        assert_reproducible(compute, widths=[1])
    assert (data.tolist(), tensor.tolist()) == ([1, 2, 3, 4], [1] * 4)
