"""What says where or what the numbers are is exact, whatever tolerance the numbers get."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from support import failures

# Each gives another structure for n = 1 than for n = 0.
STRUCTURES = {
    "sparse shape": lambda n: scipy.sparse.coo_array(([1.0], ([0], [0])), shape=(5000 + n, 9)),
    "sparse indices": lambda n: scipy.sparse.csr_array(([1.0], ([4000 + n], [0])), (5000, 9)),
    "torch indices": lambda n: torch.eye(9).roll(n, 1)[:1].to_sparse(),
    "torch shape": lambda n: torch.empty(5000 + n).shape,
    "integer labels": lambda n: pd.Series([0.5], [20240101 + n]),
    "levels": lambda n: pd.Series([0.5], pd.MultiIndex.from_tuples([("a", 5000 + n)])),
    "columns": lambda n: pd.DataFrame([[0.5]], columns=[5000 + n]),
    "name": lambda n: pd.Series([0.5], name=5000 + n),
    "codes": lambda n: pd.Series(pd.Categorical.from_codes([n], ["a", "b"])),
    "categories": lambda n: pd.Series(pd.Categorical([5000 + n])),
    "periods": lambda n: pd.Series([pd.Period("2024-01-01") + n]),
    "mask": lambda n: np.ma.masked_array([0.0, 1.0], [n, False]),
    "missing": lambda n: pd.Series([None if n else 0, 1], dtype="Int64"),
    "bool": lambda n: {"x": 0.5, "converged": not n},
}


@pytest.mark.parametrize("rule", [{}, {"tol": 9}, {"rtol": 9}, {"atol": 1e9}], ids=str)
@pytest.mark.parametrize("kind", STRUCTURES)
def test_structure_is_exact(kind, rule):
    make = STRUCTURES[kind]
    assert not failures(make(0), make(0), rule=rule)
    assert failures(make(1), make(0), rule=rule)


def test_the_numbers_beside_it_keep_their_tolerance():
    def value(shift):
        return [pd.DataFrame({"a": [1 + shift]}), scipy.sparse.eye_array(3) * (1 + shift), shift]

    assert not failures(value(1), value(0), rule={"atol": 1})
