"""A `Path` stands for its contents."""

import gzip
import json
import os
import struct
import sys
import zlib

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import zarr
from astropy.io import fits
from PIL import Image

from pytest_numgold.values import files
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.walk import flatten_ignoring
from support import failures


def hdf5(path, x, note):
    with h5py.File(path, "w") as file:
        file["group/x"], file["elsewhere"] = x, h5py.ExternalLink("other.h5", "/x")
        file["group/x"].attrs["note"], file.attrs["empty"] = note, h5py.Empty("f")


def netcdf(path, x, note):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("n", len(x))
        file.createGroup("group").createVariable("x", "f8", "n")[:] = x
        file.note = note


def fits_units(x, note):
    table = fits.BinTableHDU.from_columns([fits.Column("name", "4A", array=["a", "b"])])
    units = [
        fits.PrimaryHDU(),
        fits.ImageHDU(x, name="SCI"),
        fits.ImageHDU(x * 0, name="SCI"),
        table,
    ]
    units[0].header.update(note=note, third=-1e-30 / 3, history="one")
    return fits.HDUList(units)


def zarr_group(path, x, note):
    zarr.open_group(path, mode="w", attributes={"note": note})["x"] = x


def parquet(path, x, note):
    pd.DataFrame({"x": x, "note": note}).to_parquet(path)


WRITERS = {
    "npy": lambda path, x, note: np.save(
        path, np.rec.fromarrays([x, [note] * len(x)], names="x,note")
    ),
    "npz": lambda path, x, note: np.savez(path, x=x, note=note),
    "json": lambda path, x, note: path.write_text(json.dumps({"x": x.tolist(), "note": note})),
    "parquet": parquet,
    "nc": netcdf,
    "h5": hdf5,
    "fits": lambda path, x, note: fits_units(x, note).writeto(path),
    "zarr": zarr_group,
    "safetensors": lambda path, x, note: safetensors.numpy.save_file(
        {"x": x}, path, {"note": note}
    ),
    "csv.gz": lambda path, x, note: path.write_bytes(
        gzip.compress(f"note {note}\n{x.tolist()}".encode())
    ),
}
X = np.linspace(1, 2, 400) / 3


def bits(value, *ignore):
    return {path: identity(x) for path, x in flatten_ignoring(value, ignore).leaves.items()}


@pytest.mark.parametrize("suffix", WRITERS)
def test_numbers_take_the_tolerance_and_attributes_count(tmp_path, suffix):
    def written(name, x, note="Monday"):
        WRITERS[suffix](path := tmp_path / f"{name}.{suffix}", x, note)
        return path

    first, dated = written("a", X), written("b", X, "Friday")
    assert bits(written("c", X)) == bits(first) != bits(dated)
    key = {"fits": "NOTE", "csv.gz": "note *"}.get(suffix, "note")
    assert bits(first, key) == bits(dated, key)
    assert not failures(written("d", np.nextafter(X, 2)), first)
    assert failures(written("e", X + 1e-9), first)


@pytest.mark.parametrize("suffix", [x for x in WRITERS if x != "zarr"])
def test_a_missing_or_cut_file_is_named(tmp_path, suffix):
    path = tmp_path / f"out.{suffix}"
    with pytest.raises(ValueError, match=r"can't read .*out\..*: No such file"):
        bits({"result": path})
    WRITERS[suffix](path, X, "Monday")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 7])
    with pytest.raises(ValueError, match=r"can't read .*out\."):
        bits(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "opener"), [("h5", h5py.File), ("nc", netCDF4.Dataset), ("fits", fits.open)]
)
def test_an_open_file_is_like_its_path(tmp_path, suffix, opener):
    WRITERS[suffix](path := tmp_path / f"out.{suffix}", X, "Monday")
    with opener(path) as file:
        opened = bits(file)
    assert opened == bits(path)


def test_so_are_fits_and_zarr_objects_and_images(tmp_path):
    fits_units(X, "a").writeto(tmp_path / "a.fits", checksum=True)
    assert bits(fits_units(X, "a")) == bits(tmp_path / "a.fits")
    zarr_group(tmp_path / "a.zarr", X, "a")
    assert bits(zarr.open(tmp_path / "a.zarr")) == bits(tmp_path / "a.zarr")
    (image := Image.linear_gradient("L")).save(tmp_path / "a.PNG")
    assert bits(image) == bits(tmp_path / "a.PNG")


def test_line_ends_and_a_byte_order_mark_dont_count(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"t,x\n1,2.5\n")
    (tmp_path / "b.csv").write_bytes(b"\xef\xbb\xbft,x\r\n1,2.5")
    assert bits(tmp_path / "a.csv") == bits(tmp_path / "b.csv")


def test_nothing_is_unpickled_and_other_bytes_are_exact(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(ValueError, match="allow_pickle"):
        bits(tmp_path / "a.npy")
    (tmp_path / "a.pkl").write_bytes(b"\x80\x04K\x01.")
    flat = flatten_ignoring(tmp_path / "a.pkl")
    assert flat.leaves[""].exact and "isn't UTF-8" in flat.remarks[0]


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.h5").touch()
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ValueError, match="pip install h5py"):
        bits(tmp_path / "a.h5")


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and pipes")
def test_a_folder_with_links_and_limits(tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    (tmp_path / "outside.txt").write_text("1.5")
    (out / "link.txt").symlink_to(tmp_path / "outside.txt")
    (out / "loop").symlink_to(out)
    os.mkfifo(out / "pipe.log")
    with pytest.raises(ValueError, match=r"pipe\.log: it isn't a plain file"):
        bits(out)
    leaves = flatten_ignoring(out, ["*.log"]).leaves
    assert [leaf.array.item() for leaf in leaves.values()] == ["a link out", "a link to ."]
    monkeypatch.setattr(files, "MOST_FILES", 1)
    with pytest.raises(ValueError, match="up to 1 files"):
        bits(out, "*.log")


def test_a_huge_array_in_a_small_file_is_refused_unless_it_is_ignored(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = X
        file.create_dataset("huge", (10**6, 10**6), "f8", chunks=True)
    with pytest.raises(ValueError, match="larger than 4 GiB"):
        bits(tmp_path / "a.h5")
    assert list(bits(tmp_path / "a.h5", "huge")) == ["['x']"]


def test_a_key_means_part_of_a_files_name_only_if_nothing_else_has_it(tmp_path):
    def checked(key):
        return {path.split("'")[1] for path in flatten_ignoring(tmp_path, [key]).leaves}

    for name, content in {"a.json": '{"x": 1, "history": 2}', "history.csv": "1.5"}.items():
        (tmp_path / name).write_text(content)
    assert checked("history") == {"a.json", "history.csv"}
    assert checked("history.csv") == checked("*.csv") == checked("csv") == {"a.json"}


def test_a_classic_netcdf_file_that_is_cut_is_refused(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("n", 1000)
        file.createVariable("x", "f8", "n")[:] = 1.5
    assert flatten_ignoring(path).leaves
    path.write_bytes(path.read_bytes()[:4000])
    with pytest.raises(ValueError, match="cut short"):
        flatten_ignoring(path)


def test_colours_of_16_bits_are_refused(tmp_path):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header, pixels = b"IHDR" + struct.pack(">IIBB3x", 1, 1, 16, 2), zlib.compress(bytes(7))
    chunks = b"".join(map(chunk, (header, b"IDAT" + pixels, b"IEND")))
    (path := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    with pytest.raises(ValueError, match="16-bit colours"):
        flatten_ignoring(path)
    Image.fromarray(np.full((1, 1), 257, np.uint16)).save(path)
    assert flatten_ignoring(path).leaves["['data']"].array == 257


def link_to(path, n):
    with h5py.File(path, "w") as file:
        file["x"] = h5py.ExternalLink(f"run{n}.h5", "/x")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", lambda path, n: pd.DataFrame({"x": [1.5]}, range(n, n + 1)).to_parquet(path)),
        ("a.h5", link_to),
        ("a.bin", lambda path, n: path.write_bytes(b"\0" + b" " * (n + 1) + b"\0")),
    ],
)
def test_a_change_beside_the_numbers_is_seen(tmp_path, name, write):
    def written(n):
        write(tmp_path / name, n)
        return {x: identity(leaf) for x, leaf in flatten_ignoring(tmp_path / name).leaves.items()}

    assert written(0) == written(0) != written(1)


@pytest.mark.parametrize(("opener", "name"), [(h5py.File, "a.h5"), (netCDF4.Dataset, "a.nc")])
def test_a_closed_file_is_named_as_that(tmp_path, opener, name):
    (file := opener(tmp_path / name, "w")).close()
    with pytest.raises(ValueError, match="is closed"):
        flatten_ignoring(file)
