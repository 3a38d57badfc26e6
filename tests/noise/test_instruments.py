"""What the probes do to real code, and what they must leave alone."""

import ast
import io
import math
import multiprocessing
import os
import pickle
import runpy
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from pytest_numgold import assert_agrees
from pytest_numgold.plugin.forgiving import forgive_assertions
from pytest_numgold.rerun.children import Inherited, Probing
from pytest_numgold.runtime.float64 import Float64, widening_of_test
from pytest_numgold.runtime.nudging import NudgedFunctions
from pytest_numgold.runtime.rounding import (
    Rounding,
    RoundingOnImport,
    ShakenRounding,
    can_direct_rounding,
)

pytestmark = pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround")

X = np.random.default_rng(0).random(200) + 0.5
REAL_COS = np.cos


@pytest.mark.parametrize(
    "cosines",
    [
        lambda x: np.cos(x),
        lambda x: REAL_COS(x),
        lambda x: np.cos(x.astype("f4")),
        lambda x: np.cos(np.ma.array(x)),
        lambda x: [np.cos(each) for each in x],
        lambda x: [math.cos(each) for each in x.tolist()],
        lambda x: np.cos(pytest.importorskip("pandas").Series(x)),
    ],
)
def test_a_function_is_moved_by_one_step_either_way(cosines):
    plain = cosines(np.r_[X, X, 0])
    with NudgedFunctions(0):
        nudged = cosines(np.r_[X, X, 0])
    assert type(nudged) is type(plain)
    moves = (np.asarray(nudged) - plain) / np.spacing(np.abs(plain))
    assert (
        np.count_nonzero(abs(moves) == 1) > 390 and max(abs(moves)) == 1 and abs(sum(moves)) < 100
    )
    assert list(moves[:200]) == list(moves[200:400]) and list(moves)[-1] == 0
    assert np.array_equal(cosines(np.r_[X, X, 0]), plain) and REAL_COS is np.cos


def test_a_nudged_function_passes_for_the_real_one():
    real = vars(np)["exp"]
    with NudgedFunctions(0):
        assert {real: "known"}[np.exp] == "known" and np.exp.nin == 1
        assert pickle.loads(pickle.dumps(np.exp))(0.0) == 1
        with mock.patch.object(math, "exp", abs):
            assert math.exp(-2) == 2
        assert math.exp(0) == 1 and math.pow(0.5, 2) == np.power(0.5, 2) == 0.25


@pytest.mark.slow
def test_numba_compiles_the_real_functions():
    numba = pytest.importorskip("numba")
    with NudgedFunctions(0):
        assert numba.njit(lambda x: math.exp(x) + np.sin(x) + REAL_COS(x))(0.0) == 2


def test_mirrored_runs_round_each_line_in_opposite_directions():
    def directions(instrument):
        found = []
        with instrument:
            note(found)
        return np.array(found)

    def note(found):
        for _ in range(50):
            found.append(int(1 + X[0] * 1e-30 > 1) - int(1 - X[0] * 1e-30 < 1))

    first, other = (directions(ShakenRounding(3, is_mirrored=x)) for x in (False, True))
    assert set(first) == {-1, 0, 1} and list(first) == list(-other)
    assert 1 + X[0] * 1e-30 == 1 - X[0] * 1e-30


def test_only_the_projects_modules_are_rounded_as_they_load(tmp_path, monkeypatch):
    source = "TINY = 1e-30\nLITERAL = 0.3\nIS_UP = 1 + TINY > 1\n"
    (libraries := tmp_path / "site-packages").mkdir()
    for file in (libraries / "a_library.py", libraries / "installed.py", tmp_path / "inner.py"):
        file.write_text(source)
    (tmp_path / "outer.py").write_text(f"import a_library, installed, inner\n{source}")
    for folder in (tmp_path, libraries):
        monkeypatch.syspath_prepend(folder)
    with mock.patch.dict(sys.modules), RoundingOnImport("up", ["installed"]):
        import outer
    modules = (outer, outer.inner, outer.installed, outer.a_library)
    assert [x.IS_UP for x in modules] == [True, True, True, False]
    assert {x.LITERAL for x in modules} == {0.3}
    assert not runpy.run_path(str(tmp_path / "inner.py"))["IS_UP"]


@pytest.mark.parametrize(
    ("body", "goes_on"),
    [
        ("assert seen.append(1)", True),
        ("for _ in [1]:\n    np.testing.assert_equal(seen.append(1), 2)", True),
        (
            "with pytest.raises(AssertionError) as x:\n    assert seen.append(1)\nx.value",
            True,
        ),
        ("with pytest.raises(KeyError):\n    seen.append(1)", True),
        ("with memoryview(b''):\n    assert 0\n    seen.append(1)", True),
        ("try:\n    assert 0\nexcept AssertionError:\n    seen.append(1)", True),
        ("try:\n    assert 0\n    seen.append(1)\nfinally:\n    pass", True),
        ("seen.append(1)\nnp.linalg.inv(np.zeros((2, 2)))", False),
    ],
)
def test_a_probe_goes_on_past_an_assertion_but_no_other_error(body, goes_on):
    forgive_assertions(module := ast.parse(f"{body}\nseen.append(2)"))
    seen = []
    try:
        exec(compile(module, "test", "exec"), {"seen": seen, "np": np, "pytest": pytest})
    except np.linalg.LinAlgError:
        assert not goes_on
    assert seen == [1, 2][: 1 + goes_on]


@pytest.mark.parametrize(
    ("options", "variables", "is_reached"),
    [(["-u"], {}, True), (["-u", "-I"], {}, False), ([], {"PYTHONPATH": "."}, False)],
)
def test_a_python_that_skips_the_probe_is_named(options, variables, is_reached):
    with Probing(Inherited(Rounding("up"))) as reach:
        command = [sys.executable, *options, "-c", "x = 1.0; exit(x + 1e-30 > x)"]
        code = subprocess.call(command, env=os.environ | variables)
    assert bool(code) == is_reached == (not reach.programs)


@pytest.mark.parametrize("assign", [False, True])
def test_loaded_weights_are_widened_and_trained(assign):
    state = torch.nn.BatchNorm1d(8).state_dict() | {"weight": torch.rand(8)}
    torch.save(state, file := io.BytesIO())

    def step():
        file.seek(0)
        model = torch.nn.BatchNorm1d(8)
        model.load_state_dict(torch.load(file), assign=assign)
        model(torch.from_numpy(X.astype("f4")).view(-1, 8)).pow(4).sum().backward()
        return model.weight.grad, model.running_var

    plain = step()
    with Float64(), widening_of_test() as widening:
        wide = step()
    assert wide[0].dtype == torch.float64 and widening.outside
    assert_agrees(wide, plain, tol=1e-4)


@pytest.mark.slow
def test_a_spawned_rank_computes_in_float64_too():
    with Inherited(Float64()), multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(eval, ("(__import__('torch').ones(1).float() / 3).item()",)) == 1 / 3
