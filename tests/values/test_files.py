"""A `Path` stands for its contents."""

import gzip
import json
import os
import struct
import sys
import zlib
from collections import Counter

import h5py
import ml_dtypes
import netCDF4
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.io
import tifffile
import zarr
from astropy.io import fits
from PIL import Image

from one_golden import OneGolden
from pytest_numgold import up_to
from pytest_numgold.values import files
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.walk import flatten_ignoring
from support import failures


def hdf5(path, x, note):
    with h5py.File(path, "w") as file:
        file["group/x"], file["again"] = x, h5py.SoftLink("/group/x")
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
    "mat": lambda path, x, note: scipy.io.savemat(path, {"x": x, "note": note}),
    "tif": lambda path, x, note: tifffile.imwrite(path, x.reshape(-1, 8), software=note),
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
    key = {"fits": "NOTE", "tif": "Software", "csv.gz": "note *"}.get(suffix, "note")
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
    assert flat.leaves[files.UNDECODED].exact and "isn't text" in flat.remarks[0]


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
    assert leaves["['link.txt']['{}'][0]"].array == 1.5
    assert leaves["['loop']"].array == "a link to ."
    (out / "up").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="holds the link itself"):
        bits(out, "*.log")
    (out / "gone").symlink_to(tmp_path / "gone")
    with pytest.raises(ValueError, match=r"gone, which is missing"):
        bits(out, "*.log", "up")
    monkeypatch.setattr(files.folders, "MOST_FILES", 0)
    with pytest.raises(ValueError, match="up to 0 files"):
        bits(out, "*.log", "up", "gone")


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


@pytest.mark.parametrize("model", ["CLASSIC", "64BIT_OFFSET", "64BIT_DATA"])
@pytest.mark.parametrize("types", [["f8"], ["i2"], ["i1", "f8"]])
@pytest.mark.parametrize("length", [3, None], ids=["fixed", "records"])
def test_a_classic_netcdf_file_that_lacks_one_byte_is_refused(tmp_path, model, types, length):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format=f"NETCDF3_{model}") as file:
        file.history = "h" * 2001
        file.createDimension("n", length)
        for dtype in types:
            file.createVariable(dtype, dtype, "n")[:] = [1, 2, 7]
    content, whole = path.read_bytes(), bits(path)
    end = content.rindex(np.array(7, f">{types[-1]}").tobytes()) + int(types[-1][1])
    path.write_bytes(content[:end])
    assert bits(path) == whole
    path.write_bytes(content[: end - 1])
    with pytest.raises(ValueError, match="cut short"):
        bits(path)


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


@pytest.mark.parametrize(("opener", "name"), [(h5py.File, "a.h5"), (netCDF4.Dataset, "a.nc")])
def test_a_closed_file_is_named_as_that(tmp_path, opener, name):
    (file := opener(tmp_path / name, "w")).close()
    with pytest.raises(ValueError, match="is closed"):
        flatten_ignoring(file)


@pytest.mark.parametrize("suffix", [x for x in WRITERS if x not in ("zarr", "csv.gz")])
def test_every_format_may_be_gzipped(tmp_path, suffix):
    WRITERS[suffix](path := tmp_path / f"out.{suffix}", X, "Monday")
    (packed := tmp_path / f"out.{suffix}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert bits(packed) == bits(path)


def test_a_small_gzip_file_may_not_unpack_to_a_huge_one(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_TEXT_BYTES", 1 << 20)
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b" " * (2 << 20)))
    with pytest.raises(ValueError, match="unpacks to more than 1 MiB"):
        bits(path)


def test_the_time_stamp_of_a_mat_file_doesnt_count_and_a_text_stays_one(tmp_path):
    WRITERS["mat"](path := tmp_path / "a.mat", X, "Monday")
    before, content = bits(path), path.read_bytes()
    path.write_bytes(b"MATLAB 5.0 MAT-file, Created on: another day".ljust(116) + content[116:])
    assert bits(path) == before
    path.write_text("# name: x\n1.5 2.5\n")
    assert "['{} {}'][1]" in bits(path)


@pytest.mark.parametrize("name", ["out.parquet", "out"])
def test_partitioned_parquet_repeats(tmp_path, name):
    def written(folder, *batches):
        for values in batches:
            frame = pd.DataFrame({"k": [1, 2], "v": values})
            frame.to_parquet(tmp_path / folder / name, partition_cols=["k"])
        return bits(tmp_path / folder)

    first, second = [1.5, 2.5], [3.5, 4.5]
    assert written("a", first, second) == written("b", second, first)
    assert written("c", first) == written("d", first) != written("e", first[::-1])


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16"])
def test_safetensors_of_narrow_floats_open(tmp_path, dtype):
    weights = np.array([1.5, -2], getattr(ml_dtypes, dtype))
    safetensors.numpy.save_file({"w": weights}, tmp_path / "a.safetensors")
    assert bits(tmp_path / "a.safetensors") == bits({"w": weights})


def test_a_tiff_whose_pages_form_a_loop_is_refused(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.ones((2, 2)))
    content = bytearray(path.read_bytes())
    link = 10 + 12 * content[8]  # it follows the tags of the first page, which is at 8
    content[link] = 8
    path.write_bytes(content)
    with pytest.raises(ValueError, match="leads back"):
        bits(path)


@pytest.mark.parametrize(
    "options",
    [{}, {"ignore": ["*.log", "date *"], "tol": {"step*": 1e-9}}, {"compare": up_to.order(axis=0)}],
    ids=["plain", "keys", "order"],
)
def test_the_check_of_a_folder_is_linear(tmp_path, options):
    """It counts the lines that run, which a loop over all paths for each path would square."""

    def lines_run(count):
        def write(number):
            for index in range(count):
                (out / f"{index}.txt").write_text(f"date 1\nstep {index} {number}\n")
                (out / f"{index}.log").write_text("")
            return out

        def trace(frame, event, argument):
            counter[event] += 1
            return trace

        (out := tmp_path / str(count)).mkdir()
        golden, counter, outer = OneGolden(tmp_path), Counter(), sys.gettrace()
        golden.record("REGEN", write(1.50001), "a", **options)
        write(1.50002)
        sys.settrace(trace)
        try:
            assert golden.check(out, "b", **options).passed
        finally:
            sys.settrace(outer)
        return counter["line"]

    lines_run(1)  # which imports and fills caches
    small, middle, large = map(lines_run, (8, 16, 32))
    assert large - middle < 2.04 * (middle - small)


def test_a_mat_file_of_version_7_3_is_hdf5_without_the_time_stamp(tmp_path):
    def written(day):
        with h5py.File(path := tmp_path / f"{day}.mat", "w", userblock_size=512) as file:
            file["x"] = X
        with path.open("r+b") as raw:
            raw.write(f"MATLAB 7.3 MAT-file, Created on: {day}".ljust(124).encode() + b"\0\2IM")
        return bits(path)

    assert written("Monday") == written("Friday") == bits({"x": X})
