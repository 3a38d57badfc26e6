"""The tests that recorded the goldens beside this file. Neither may ever change.

They hold what format 3 has added.
"""

import numpy as np
import pandas as pd
import scipy.sparse

from pytest_numgold import assert_golden, up_to

SEVENTHS = np.arange(1, 41) / 7


def test_folder(tmp_path):
    lines = [f"step {n}: energy {x:.6E} eV" for n, x in enumerate(SEVENTHS)]
    (tmp_path / "run.log").write_text("\n".join(["took 3 s", *lines]))
    np.savez(tmp_path / "state.npz", field=SEVENTHS)
    assert_golden(tmp_path, ignore="took *")


def test_rows():
    frame = pd.DataFrame({"id": range(40), "value": SEVENTHS}, SEVENTHS / 3)
    assert_golden(frame, "frame", compare=up_to.order(axis=0))
    assert_golden(scipy.sparse.csr_array(np.diag(SEVENTHS)), "sparse", compare=up_to.order(axis=0))


def test_error_bars():
    assert_golden(SEVENTHS, atol=SEVENTHS / 100)


def test_sketch():
    assert_golden(np.r_[np.arange(2000) / 7000, np.arange(8) * 10**6], store="sketch")


def test_growth():
    path = [0.3]
    for _ in range(200):
        path.append(3.9 * path[-1] * (1 - path[-1]))
    assert_golden(path)
