"""The tests that recorded the goldens beside this file. Neither may ever change.

They hold what format 4 has added.
"""

import dataclasses
import gzip
import io
import threading

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import safetensors.numpy
import scipy.io
import tifffile
import xarray
import zarr
from astropy.io import fits
from PIL import Image

from pytest_numgold import assert_golden

FEW = np.arange(1, 41)[:3] / 7


@dataclasses.dataclass
class Result:
    values: object
    solver: str = "newton"

    def __post_init__(self):
        self.doubled = 2 * self.values


class Model:
    def __init__(self, file):
        self.name, self.prior, self.owner, self.file = "model", None, self, file
        self.lock, self.rule = threading.Event(), max
        self.first = self.second = Part()
        self._weights, self._degree, self._threads = 3 * FEW, 3, 8

    @property
    def degree(self):
        return self._degree


class Part:
    def __init__(self):
        self.scale = FEW[0]


class Bunch(dict):
    pass


def test_objects(tmp_path):
    (tmp_path / "key.txt").write_text("made up\n")
    bunch = Bunch(x=FEW)
    bunch.error = FEW / 8
    assert_golden([Result(FEW), Model(tmp_path / "key.txt"), bunch])


def test_metadata():
    frame = pd.DataFrame({"x": FEW})
    frame.attrs["rmse"] = 0.5
    dataset = xarray.Dataset({"x": ("n", FEW)}, attrs={"title": "run"})
    assert_golden([frame, dataset, pyarrow.table({"x": FEW}, metadata={"unit": "m"})])


def test_texts(tmp_path):
    rows = "".join(f"  {n:03}  {x:.6E} -00:30\r\n" for n, x in enumerate(FEW))
    blocks = "".join(
        f"{x}\n{y * FEW[0]:.7e}\n{y * FEW[1]:.7e}\n" for x, y in (("p", 1e5), ("q", 1))
    )
    (tmp_path / "table.txt").write_bytes(f"\ufeffn x\r\n{rows}".encode())
    (tmp_path / "blocks.vtk").write_text(blocks)
    (tmp_path / "commas.csv").write_text(f"a;b\n1;{FEW[0]:.6f}\n".replace(".", ","))
    (tmp_path / "latin.csv").write_bytes("T [°C]\n7.5\n".encode("latin-1"))
    (tmp_path / "state.bin").write_bytes(b"\0\1")
    assert_golden([tmp_path, f"took 3 s\nenergy {FEW[0]:.9f}\n"], ignore="took *")


def test_files(tmp_path):
    arrays = io.BytesIO()
    np.save(arrays, FEW)
    np.save(arrays, 2 * FEW)
    (tmp_path / "a.npy.gz").write_bytes(gzip.compress(arrays.getvalue()))
    np.savez(tmp_path / "a.npz", x=FEW)
    (tmp_path / "a.json").write_text(f'{{"x": {FEW[0]:.9f}, "x": 2.5}}')
    table = pyarrow.table({"x": FEW}, metadata={"unit": "m"})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    safetensors.numpy.save_file({"x": FEW}, tmp_path / "a.safetensors", {"unit": "m"})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/x"], file["link"] = FEW, h5py.SoftLink("/group/x")
        file.attrs["best"] = file["group/x"].ref
        file.create_dataset("phase", data=[0, 1], dtype=h5py.enum_dtype({"gas": 0, "ice": 1}))
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 3)
        variable = file.createVariable("x", "f8", "n")
        variable[:], variable.valid_max = FEW, 0.3
    fits.HDUList([fits.PrimaryHDU(FEW), fits.ImageHDU(FEW)]).writeto(tmp_path / "a.fits")
    zarr.open_group(tmp_path / "a.zarr", mode="w", attributes={"unit": "m"})["x"] = FEW
    scipy.io.savemat(tmp_path / "a.mat", {"x": FEW})
    tifffile.imwrite(tmp_path / "a.tif", np.outer(FEW, FEW), metadata=None, software="test")
    Image.fromarray(np.arange(6, dtype="u1").reshape(2, 3)).save(tmp_path / "a.png")
    assert_golden(tmp_path)
