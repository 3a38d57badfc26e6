import numpy as np
import pytest
import torch
from torch import nn

from pytest_numgold import assert_agrees, trace
from pytest_numgold.values.walk import flatten
from support import normal

X = torch.from_numpy(normal(3, 4))


class Nested(nn.Module):
    def forward(self, x):
        return {"out": (x + 1, None), "cache": object()}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.relu, self.shared = Nested(), nn.ReLU(inplace=True), nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.shared(self.relu(self.shared(x))))["out"][0]


def traced(model, **options):
    with trace(model, **options) as points:
        model(X).sum().backward()
    return flatten(points)


def test_points_come_in_execution_order():
    assert list(traced(Model())) == [
        "['shared']",
        "['relu']",
        "['shared#2']",
        "['last']['out'][0]",
        "['(output)']",
    ]


def test_an_in_place_operation_leaves_the_point_before_it():
    model = Model()
    assert np.array_equal(traced(model)["['shared']"].array, model.shared(X).detach())


def test_gradients_follow_in_backward_order():
    model = Model()
    points = traced(model, gradients=True)
    names = list(points)
    assert names.index("['shared#2.grad']") < names.index("['shared.grad']")
    assert np.array_equal(points["['shared.weight.grad']"].array, model.shared.weight.grad)


@pytest.mark.parametrize("only", ["sh*", ["shared", "x"], lambda name: name == "shared"])
def test_filters(only):
    assert list(traced(Model(), only=only)) == ["['shared']", "['shared#2']"]


def test_an_empty_trace_is_refused():
    with pytest.raises(ValueError, match="trace is empty"):
        traced(Model(), only="nothing")


def test_hooks_are_gone_afterwards():
    model = Model()
    with pytest.raises(RuntimeError), trace(model, gradients=True) as points:
        pass
    model(X).sum().backward()
    assert not points.points


def test_points_by_hand_name_the_first_to_diverge():
    def steps(fault):
        state = np.ones(4)
        with trace() as points:
            for step in range(12):
                state *= 1.5 + (fault if step >= 10 else 0)
                points.add("state", state)
        return points

    with pytest.raises(AssertionError, match=r"(?s)first .* is state#11:.*5\.0e-01  state#11.*#12"):
        assert_agrees(steps(0.75), steps(0))


def test_a_point_that_is_gone_comes_first_even_in_a_nest():
    def steps(*names):
        with trace() as points:
            for number, name in enumerate(names):
                points.add(name, number)
        return {"a result": len(names), "trace": points}

    with pytest.raises(AssertionError, match=r"first point that diverges is trace\['norm'\]"):
        assert_agrees(steps("a", "c"), steps("a", "norm", "c"))


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_compiled_model_keeps_its_layers(is_warm):
    model = torch.compile(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), backend="eager")
    if is_warm:
        model(torch.ones(2))
    if not hasattr(torch.compiler, "set_stance"):
        with pytest.raises(RuntimeError, match=r"needs torch 2\.6"), trace(model):
            pass
        return
    with pytest.warns(UserWarning, match="without torch.compile"), trace(model) as points:
        model(torch.ones(2))
    assert list(points.points)[:2] == ["_orig_mod.0", "_orig_mod.1"]


def test_gradients_need_a_backward_pass_inside():
    model = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="got no gradient"), trace(model, gradients=True):
        model(torch.ones(2))
