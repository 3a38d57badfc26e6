"""Each part of a file counts, also those that its library passes over unless it is asked."""

import io
import warnings
import zipfile

import h5py
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import scipy.io
import tifffile
import zarr
from astropy.io import fits
from PIL import Image, PngImagePlugin

from pytest_numgold.values.encoding import identity
from pytest_numgold.values.walk import flatten_ignoring
from support import failures

# By name: a suffix, and a function that writes such a file, with a change if `n` is 1.
CHANGES = {}
GREY = np.arange(12, dtype="u1").reshape(3, 4)


def change(suffix, opener=None):
    def register(function):
        def write(path, n):
            if opener is None:
                return function(path, n)
            with opener(path, "w") as file:
                return function(file, n)

        CHANGES[function.__name__] = suffix, write
        return function

    return register


hdf5, netcdf = change("h5", h5py.File), change("nc", netCDF4.Dataset)


def beside(file, name, values):
    with h5py.File(file.filename.replace("out.h5", name), "w") as other:
        other["u"] = values


def virtual(file, source):
    layout = h5py.VirtualLayout((2,), "f8")
    layout[:] = source
    file.create_virtual_dataset("v", layout)


@hdf5
def external_link(file, n):
    beside(file, "u.h5", [1.5, 2.5 + n])
    file["u"] = h5py.ExternalLink("u.h5", "/u")


@hdf5
def soft_link(file, n):
    file.update(a=[1.5], b=[1.5], best=h5py.SoftLink("/" + "ab"[n]))


@hdf5
def virtual_dataset(file, n):
    beside(file, "u.h5", [1.5, 2.5 + n])
    virtual(file, h5py.VirtualSource("u.h5", "u", (2,)))


@hdf5
def reference(file, n):
    file.update(a=[1.5], b=[1.5])
    file.attrs["best"] = file["ab"[n]].ref


@hdf5
def references_in_a_table(file, n):
    file.update(a=[1.5], b=[1.5])
    file["t"] = np.array([(1, file["ab"[n]].ref)], [("i", "i4"), ("to", h5py.ref_dtype)])


@hdf5
def region_reference(file, n):
    file["a"] = np.ones(4)
    file.attrs["peak"] = file["a"].regionref[n : n + 2]


def phases(n):
    return h5py.enum_dtype({"gas": n, "ice": 1 - n})


@hdf5
def enum(file, n):
    file.create_dataset("v", data=[0, 1], dtype=phases(n))


@hdf5
def enum_of_an_attribute(file, n):
    file.attrs.create("phase", 0, dtype=phases(n))


@hdf5
def enum_in_a_table(file, n):
    file["t"] = np.zeros(2, [("x", "f8"), ("phase", phases(n))])


@hdf5
def scale(file, n):
    file.update(v=np.ones((2, 2)), x=[1.5, 2.5])
    file["x"].make_scale()
    file["v"].dims[n].attach_scale(file["x"])


@hdf5
def named_enum(file, n):
    file["phase"] = phases(n)


@hdf5
def attribute_of_a_named_type(file, n):
    file["length"] = np.dtype("f8")
    file["length"].attrs["unit"] = ["m", "km"][n]


@hdf5
def named_type_of_a_dataset(file, n):
    file.update(a=np.dtype("f8"), b=np.dtype("f8"))
    file.create_dataset("v", data=[1.5], dtype=file["ab"[n]])


@hdf5
def fill_value(file, n):
    file.create_dataset("v", data=[1.5, -1], fillvalue=-1 - n)


@hdf5
def ragged_rows(file, n):
    rows = file.create_dataset("v", (2,), h5py.vlen_dtype("f8"))
    rows[0], rows[1] = [1.5], [2.5, 3.5 + n]


@change("h5")
def user_block(path, n):
    h5py.File(path, "w", userblock_size=512).close()
    with path.open("r+b") as file:
        file.write(b"run %d" % n)


def variable(file, dtype, values, **attributes):
    file.createDimension("x", len(values))
    made = file.createVariable("v", dtype, "x")
    made[:] = values
    made.setncatts(attributes)


@netcdf
def beyond_the_valid_range(file, n):
    variable(file, "f8", np.ma.masked_equal([0, 50, 100.1 + n], 0), valid_range=[0.0, 100.0])


@netcdf
def missing_or_unwritten(file, n):
    variable(file, "f8", [1.5, [-9, -99][n]], missing_value=[-9.0, -99.0])


@netcdf
def lost_in_unpacking(file, n):
    variable(file, "i2", [1, 2 + n], scale_factor=np.float32(1e-9), add_offset=np.float32(300))


@netcdf
def netcdf_enum(file, n):
    variable(file, file.createEnumType("u1", "phase", {"gas": n, "ice": 1 - n}), np.uint8([0, 1]))


@netcdf
def unused_dimension(file, n):
    file.createDimension("x", 3 + n)


@netcdf
def latin_1_attribute(file, n):
    file.units = ["°C", "µC"][n].encode("latin-1")


def appended(save):
    def write(path, n):
        save(path)
        path.write_bytes(path.read_bytes() + b"note %d" % n)

    return write


@change("npy")
def second_array(path, n):
    with path.open("wb") as file:
        np.save(file, np.ones(2))
        np.save(file, np.ones(2) + n)


@change("npz")
def repeated_member(path, n):
    with zipfile.ZipFile(path, "w") as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for value in (1.5 + n, 5.5):
            with archive.open("x.npy", "w") as member:
                np.save(member, value)


@change("json")
def repeated_key(path, n):
    path.write_text(f'{{"loss": {1.5 + n}, "loss": 5.5, "loss#1": 0}}')


@change("json")
def exponent_beyond_float64(path, n):
    path.write_text(f"[{1.5 + n}e-400]")


@change("json")
def digits_beyond_float64(path, n):
    path.write_text(f"[0.10000000000000000000000{n + 1}]")


@change("parquet")
def footer_metadata(path, n):
    pl.DataFrame({"v": [1.5]}).write_parquet(path, metadata={"dt": str(0.5 + n)})


@change("parquet")
def field_metadata(path, n):
    schema = pa.schema([pa.field("v", pa.float64(), metadata={"unit": ["m", "km"][n]})])
    pq.write_table(pa.table({"v": [1.5]}, schema), path)


@change("parquet")
def range_index(path, n):
    pd.DataFrame({"x": [1.5]}, range(n, n + 1)).to_parquet(path)


@change("safetensors")
def tensor_named_like_the_metadata(path, n):
    safetensors.numpy.save_file({"attrs": np.ones(2)}, path, {"step": str(n)})


@change("mat")
def repeated_variable(path, n):
    scipy.io.savemat(path, {"x": 1.5 + n})
    scipy.io.savemat(second := io.BytesIO(), {"x": 5.5})
    path.write_bytes(path.read_bytes() + second.getvalue()[128:])


@change("mat")
def struct_and_cells(path, n):
    scipy.io.savemat(path, {"s": {"name": "a", "cells": np.array([1.5 + n, "b"], object)}})


@change("mat")
def logical_or_integer(path, n):
    scipy.io.savemat(path, {"x": np.ones(2, [bool, "u1"][n])})


@change("fits")
def comment_of_a_card(path, n):
    fits.PrimaryHDU(header=fits.Header([("EXPTIME", 1.5, ["[s]", "[ms]"][n])])).writeto(path)


@change("fits")
def card_without_a_keyword(path, n):
    fits.PrimaryHDU(header=fits.Header([("", f"note {n}"), ("A", 1)])).writeto(path)


@change("zarr")
def dimension_names(path, n):
    names = [["x", "y"], ["y", "x"]][n]
    zarr.open_group(path, mode="w").create_array("a", data=np.ones((2, 2)), dimension_names=names)


@change("zarr")
def unconsolidated_array(path, n):
    zarr.open_group(path, mode="w", zarr_format=2)["a"] = np.ones(2)
    zarr.consolidate_metadata(path)
    zarr.create_array(path / "b", data=np.ones(2) + n, zarr_format=2)


@change("zarr")
def array_without_a_group(path, n):
    zarr.open_group(path, mode="w")["a"] = np.ones(2)
    zarr.create_array(path / "plain" / "b", data=np.ones(2) + n)


@change("zarr")
def file_among_the_chunks(path, n):
    zarr.create_array(path, data=np.ones(2))
    (path / "notes.txt").write_text(str(n))


def tiff(name, shape, dtype, **options):
    def write(path, n):
        pixels = np.ones(shape, dtype)
        pixels.flat[-1] += n
        tifffile.imwrite(path, pixels, **options)

    CHANGES[name] = "tif", write


tiff("fourth_band", (4, 5, 4), "u1", photometric="rgb", extrasamples=[0])
tiff("planes_of_16_bits", (3, 4, 5), "u2", photometric="rgb", planarconfig="separate")
tiff("pages", (6, 4, 5), "f8")
tiff("frames_without_pages", (6, 4, 5), "f4", imagej=True, truncate=True)


@change("tif")
def pixel_scale(path, n):
    tifffile.imwrite(path, GREY, extratags=[(33550, "d", 3, (30.0 + n, 30.0, 0.0), True)])


@change("tif")
def tag_of_a_later_page(path, n):
    with tifffile.TiffWriter(path) as file:
        for resolution in (1, 1, 2 + n):
            file.write(GREY, resolution=(resolution, 1), metadata=None)


@change("tif")
def level_of_a_pyramid(path, n):
    with tifffile.TiffWriter(path) as file:
        file.write(GREY, subifds=1)
        file.write(GREY[::2] + n, subfiletype=1)


@change("jpg")
def orientation(path, n):
    exif = Image.Exif()
    exif[0x112] = 1 + n
    Image.fromarray(GREY).save(path, exif=exif)


@change("gif")
def duration_of_a_frame(path, n):
    first, second = Image.fromarray(GREY), Image.fromarray(GREY * 2)
    first.save(path, save_all=True, append_images=[second], duration=[100, 200 + 100 * n])


@change("png")
def resolution(path, n):
    Image.fromarray(GREY).save(path, dpi=(72, 72 + n))


def png_chunk(kind):
    def write(path, n):
        info = PngImagePlugin.PngInfo()
        info.add(kind, b"a\0%d" % n)
        Image.fromarray(GREY).save(path, pnginfo=info)

    CHANGES[f"chunk_{kind.decode()}"] = "png", write


png_chunk(b"tEXt")
png_chunk(b"prIv")
for suffix in ("png", "jpg", "gif", "bmp", "webp"):
    CHANGES[f"end_of_a_{suffix}"] = suffix, appended(Image.fromarray(GREY).save)


@change("bin")
def spaces_among_bytes(path, n):
    path.write_bytes(b"\0" + b" " * (n + 1) + b"\0")


def bits(value, *ignore):
    return {path: identity(x) for path, x in flatten_ignoring(value, ignore).leaves.items()}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_fails_and_the_same_file_passes(tmp_path, name):
    suffix, write = CHANGES[name]
    paths = [tmp_path / folder / f"out.{suffix}" for folder in ("first", "same", "changed")]
    for path, n in zip(paths, (0, 0, 1), strict=True):
        path.parent.mkdir()
        write(path, n)
    first, same, changed = paths
    assert bits(same) == bits(first) != bits(changed)
    assert failures(changed, first)


@pytest.mark.parametrize(
    ("fill", "cause"),
    [
        (
            lambda file: file.update(v=h5py.ExternalLink("gone.h5", "/u")),
            "gone.h5/u, which is missing",
        ),
        (lambda file: virtual(file, h5py.VirtualSource("gone.h5", "u", (2,))), "u in gone.h5"),
        (lambda file: virtual(file, h5py.VirtualSource("u.h5", "gone", (2,))), "gone in u.h5"),
        (lambda file: virtual(file, h5py.VirtualSource("u.h5", "u", (4,))[2:]), "u in u.h5"),
    ],
)
def test_missing_hdf5_data_is_refused_unless_it_is_ignored(tmp_path, fill, cause):
    with h5py.File(path := tmp_path / "out.h5", "w") as file:
        file["step"] = 1
        beside(file, "u.h5", [1.5, 2.5])
        fill(file)
    with pytest.raises(ValueError, match=rf"can't read .*out\.h5: .*{cause}"):
        bits(path)
    assert list(bits(path, "v")) == ["['step']"]


def test_a_soft_link_out_of_an_asserted_group_is_followed(tmp_path):
    with h5py.File(tmp_path / "out.h5", "w") as file:
        file.update({"u": [1.5], "run/u": h5py.SoftLink("/u")})
        assert flatten_ignoring(file["run"]).leaves["['u']['data']"].array == 1.5


def test_an_open_zarr_group_has_the_arrays_that_came_after_consolidation(tmp_path):
    unconsolidated_array(path := tmp_path / "out.zarr", 0)
    assert list(bits(zarr.open_group(path, mode="r"))) == ["['a']", "['b']"]


@pytest.mark.parametrize(
    ("name", "save"),
    [("a.npy", lambda path: np.save(path, GREY)), ("a.fits", fits.PrimaryHDU(GREY).writeto)],
)
def test_bytes_after_the_end_are_refused_where_they_cant_be_read(tmp_path, name, save):
    appended(save)(tmp_path / name, 0)
    with pytest.raises(ValueError, match="can't read"):
        bits(tmp_path / name)


def test_json_with_all_the_digits_of_a_float64_takes_the_tolerance(tmp_path):
    for name, number in (("a.json", 0.1), ("b.json", np.nextafter(0.1, 1))):
        (tmp_path / name).write_text(f"[{number:.25e}, 0e-400]")
    assert not failures(tmp_path / "a.json", tmp_path / "b.json")
