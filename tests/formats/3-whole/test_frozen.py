"""The tests that recorded the goldens beside this file. Neither may ever change.

They hold the objects, texts and files of which format 3 stored less than later formats do.
"""

import dataclasses
import gzip
import json
import threading

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import safetensors.numpy
import xarray
import zarr
from astropy.io import fits
from PIL import Image

from pytest_numgold import assert_golden, trace

SEVENTHS = np.arange(1, 41) / 7
FEW = SEVENTHS[:3]


@dataclasses.dataclass
class Result:
    values: object
    solver: str = "newton"

    def __post_init__(self):
        self.doubled = 2 * self.values


class Model:
    def __init__(self):
        self.grid, self.name, self.prior, self.owner = FEW, "model", None, self
        self.lock, self.rule = threading.Lock(), max
        self._weights, self._degree = 3 * FEW, 3

    @property
    def degree(self):
        return self._degree


class Bunch(dict):
    pass


class Measured(np.ndarray):
    pass


def test_objects():
    bunch, measured = Bunch(x=FEW), FEW.view(Measured)
    bunch.error = measured.error = FEW / 8
    assert_golden([Result(FEW), Model(), bunch, measured])


def test_metadata():
    frame = pd.DataFrame({"x": FEW})
    frame.attrs["rmse"] = 0.5
    dataset = xarray.Dataset({"x": ("n", FEW)}, attrs={"title": "run", "rmse": 0.5})
    assert_golden([frame, dataset, pyarrow.table({"x": FEW}, metadata={"unit": "m"})])


def test_strings():
    assert_golden(f"energy {FEW[0]:.9f} eV", "tolerant", rtol=1e-6)
    assert_golden(f"energy\n{FEW[0]:.9f}\n", "exact")
    assert_golden(f"took 3 s\nenergy {FEW[0]:.9f}\n", "with a glob", ignore="took *")


def test_trace(tmp_path):
    with trace() as points:
        for step in (1, 2):
            (tmp_path / "log.txt").write_text(f"loss {FEW[step]:.9f}\n")
            points.add("log", tmp_path / "log.txt")
        points.add("model", Model())
    assert_golden(points)


def test_texts(tmp_path):
    rows = "".join(f"  {n:03}  {x:.6E} -00:30\r\n" for n, x in enumerate(FEW))
    (tmp_path / "table.txt").write_bytes(f"\ufeffn x\r\n{rows}".encode())
    (tmp_path / "commas.csv").write_text(f"a;b\n1;{FEW[0]:.6f}\n".replace(".", ","))
    (tmp_path / "latin.csv").write_bytes("T [°C]\n7.5\n".encode("latin-1"))
    (tmp_path / "plain.csv.gz").write_bytes(gzip.compress(f"{FEW[0]:.9f},1.0D-03\n".encode()))
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "state.bin").write_bytes(b"\0\1")
    assert_golden(tmp_path)


def test_files(tmp_path):
    np.save(tmp_path / "a.npy", FEW)
    np.savez(tmp_path / "a.npz", x=FEW)
    (tmp_path / "a.json").write_text(json.dumps({"x": FEW.tolist(), "note": "two\nlines"}))
    table = pyarrow.table({"x": FEW}, metadata={"unit": "m"})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    safetensors.numpy.save_file({"x": FEW}, tmp_path / "a.safetensors", {"unit": "m"})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/x"], file["link"] = FEW, h5py.SoftLink("/group/x")
        file.attrs["best"], file["group/x"].attrs["unit"] = file["group/x"].ref, "m"
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 3)
        variable = file.createVariable("x", "f8", "n")
        variable[:], variable.valid_max = FEW, 0.3
    fits.HDUList([fits.PrimaryHDU(FEW), fits.ImageHDU(FEW)]).writeto(tmp_path / "a.fits")
    zarr.open_group(tmp_path / "a.zarr", mode="w", attributes={"unit": "m"})["x"] = FEW
    for suffix in ("png", "tif", "gif", "bmp"):
        Image.fromarray(np.arange(6, dtype="u1").reshape(2, 3)).save(tmp_path / f"a.{suffix}")
    for suffix in ("jpg", "webp"):  # black, which every lossy codec keeps
        Image.new("RGB", (2, 2)).save(tmp_path / f"a.{suffix}")
    assert_golden(tmp_path)
