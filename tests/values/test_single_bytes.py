"""A change of one byte of a file fails or is refused, unless the byte is of a kind named here.

Each format has a sample, and a function that names the places which hold no part of the result:
padding, stamps of the time or the writer, and notes on where the parts lie and how they are packed.
"""

import gzip
import io
import json
import random
import re

import h5py
import netCDF4
import numpy as np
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
from pytest_numgold.values.walk import flatten

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).random((3, 4))
RGB = np.random.default_rng(0).integers(0, 256, (4, 4, 3), "u1")
CHANGES = 60  # of each sample
# The bit 32 is left out, since it turns a keyword of FITS into the same one in lower case.
FLIPS = [1, 2, 4, 8, 16, 64, 128]
SAMPLES = {}


def sample(name, spare=lambda content: {}):
    def register(write):
        SAMPLES[name] = write, spare
        return write

    return register


def matching(pattern, content):
    """Return the places of the first group of each match."""
    return [at for x in re.finditer(pattern, content, re.DOTALL) for at in range(*x.span(1))]


@sample("a.csv")
def text(path):
    path.write_text("# run 007\nt;x\n0;-1,50\n1;2,5E-03\n\n  sum  -00:30 0.25\n")


def gzip_header(content):
    return {
        "the time stamp, and hints at the compression and the system": range(3, 10),
        "the last bits before the checksum": [len(content) - 9],
    }


@sample("a.csv.gz", gzip_header)
def gzipped(path):
    path.write_bytes(gzip.compress(b"t,x\n0,1.5\n1,2.5\n", mtime=1))


@sample("a.bin")
def plain_bytes(path):
    path.write_bytes(b"\0\r\n" + X.tobytes())


@sample("a.json")
def json_file(path):
    path.write_text(json.dumps({"x": [1.5, -2.25e-7], "n": 12, "note": "a b", "ok": True}))


def npy_header(content):
    return {
        "a byte order that means the same": matching(rb"'descr': '(.)", content),
        "padding": matching(rb"}( *\n)", content),
    }


@sample("a.npy", npy_header)
def npy(path):
    with path.open("wb") as file:
        np.save(file, X)
        np.save(file, RGB)


def zip_records(content):
    return {
        "versions, time stamps, and sizes that the directory repeats": matching(
            rb"PK\x03\x04(.{22})", content
        ),
        "the sizes in 64 bits": matching(rb"PK\x03\x04.{26}\w+\.npy(.{20})", content),
        "the directory's versions, time stamps, sizes and permissions": matching(
            rb"PK\x01\x02(.{38})", content
        ),
        "the count of disks and of members": matching(rb"PK\x05\x06(.{18})", content),
    }


@sample("a.npz", zip_records)
def npz(path):
    np.savez(path, x=X, rgb=RGB)


@sample("a.safetensors")
def tensors(path):
    safetensors.numpy.save_file({"x": X, "rgb": RGB}, path, {"note": "a"})


def matlab_header(content):
    second = 136 + int.from_bytes(content[132:136], "little")
    return {
        "the time stamp, an unused offset and the version": range(6, 128),
        "the last bits before each checksum": [second - 5, len(content) - 5],
    }


@sample("a.mat", matlab_header)
def matlab(path):
    scipy.io.savemat(path, {"x": X, "s": {"note": "a"}}, do_compression=True)


def thrift_records(content):
    """Between the values, their names and the metadata, Thrift records say where these are."""
    results = [X[0].tobytes(), b"\1\0\0\0a\1\0\0\0b", b"first", b"second", b"step", b"0.5"]
    held = {at for x in results for at in range(content.index(x), content.index(x) + len(x))}
    return {"offsets, sizes, statistics and the writer": set(range(len(content))) - held}


@sample("a.parquet", thrift_records)
def parquet(path):
    table = pa.table({"first": X[0], "second": list("abab")})
    options = {"store_schema": False, "write_statistics": False, "compression": "none"}
    with pq.ParquetWriter(path, table.schema, **options) as file:
        file.write(table)
        file.add_key_value_metadata({"step": "0.5"})


def hdf5_free_space(content):
    return {"free space": matching(rb"(\0{64,})", content)}


@sample("a.h5", hdf5_free_space)
def hdf5(path):
    with h5py.File(path, "w", libver="latest") as file:
        file["run/x"] = X
        file["run"].attrs["note"] = np.bytes_("a")
        file["again"] = h5py.SoftLink("/run/x")


def netcdf(path, model):
    with netCDF4.Dataset(path, "w", format=model) as file:
        file.createDimension("t", None)
        file.createDimension("n", 4)
        file.note = "a"
        variable = file.createVariable("x", "f8", ("t", "n"), chunksizes=(3, 4))
        variable[:] = X
        variable.valid_max = 0.5


def classic_padding(content):
    return {
        "padding after a name or a text": matching(rb"\0\0\0\x01[a-z](\0\0\0)", content)
        + matching(rb"valid_max(\0\0\0)", content),
        "the length of a text or name, which may take in its padding": matching(
            rb"(\x01)[a-z]\0", content
        ),
        "the size of a variable, which follows from its shape": matching(
            rb"\0\0\0\x06(\0\0\0 )", content
        ),
    }


@sample("classic.nc", classic_padding)
def classic_netcdf(path):
    netcdf(path, "NETCDF3_CLASSIC")


def netcdf_4_free_space(content):
    return hdf5_free_space(content) | {
        "the B-tree that locates the chunk": matching(rb"(TREE.{92})", content),
        "the heap's notes on its references": matching(rb"(GCOL.{76})", content),
    }


@sample("a.nc", netcdf_4_free_space)
def netcdf_4(path):
    netcdf(path, "NETCDF4")


def fits_padding(content):
    return {
        "the comments on the layout": matching(
            rb"(?:SIMPLE|BITPIX|NAXIS\d?) *=.{21}(.{50})", content
        ),
        "the header's padding": range(content.index(b"END  ") + 3, 2880),
        "the data's padding": range(2880 + X.nbytes, len(content)),
    }


@sample("a.fits", fits_padding)
def fits_file(path):
    fits.PrimaryHDU(X, fits.Header([("EXPTIME", 1.5, "[s]"), ("HISTORY", "flat")])).writeto(path)


def zarr_defaults(content):
    return {
        "the name of settings that are the defaults": matching(rb'"(configuration)"', content),
        "the level of compression": matching(rb'"level": (0)', content),
    }


@sample("a.zarr/zarr.json", zarr_defaults)
@sample("a.zarr/c/0/0", lambda content: {"the flags of zstd, of which one is unused": [4]})
def zarr_array(path):
    store = next(x for x in path.parents if x.suffix == ".zarr")
    zarr.create_array(store, data=X, dimension_names=["t", "n"], attributes={"note": "a"})


def tiff_layout(content):
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        tags = file.pages[0].tags
        packing = [tags[name] for name in ("Compression", "RowsPerStrip", "StripByteCounts")]
        shorts = [tag for tag in tags if tag.valuebytecount == 2]
        texts = [tag for tag in tags if isinstance(tag.value, str)]
        last = max(tag.valueoffset + tag.valuebytecount for tag in tags)
        return {
            "how the pixels are packed": [tag.offset + at for tag in packing for at in range(12)],
            "the integer type of a size": [
                tags[x].offset + 2 for x in ("ImageWidth", "ImageLength")
            ],
            "padding after a short": [tag.offset + at for tag in shorts for at in (10, 11)],
            "a text's length, which may take in its padding": [tag.offset + 4 for tag in texts],
            "padding after a text": [
                x.valueoffset + at for x in texts for at in range(len(x.value), x.count)
            ],
            "room for a longer description": matching(rb"}(\0+)", content),
            "padding before the pixels": range(last, file.pages[0].dataoffsets[0]),
        }


@sample("a.tif", tiff_layout)
def tiff(path):
    tifffile.imwrite(path, X, extratags=[(33550, "d", 3, (30.0, 30.0, 0.0), True)])


@sample("a.png")
def png(path):
    info = PngImagePlugin.PngInfo()
    info.add_text("note", "a")
    Image.fromarray(RGB).save(path, pnginfo=info, dpi=(72, 72))


# Some changes of compressed pixels decode to the same ones.
@sample("a.gif", lambda x: {"compression": range(x.rindex(b",\0\0\0\0") + 9, len(x) - 1)})
@sample("a.jpg", lambda x: {"compression": range(x.index(b"\xff\xdb"), len(x) - 2)})
@sample("a.webp", lambda x: {"compression": range(x.index(b"VP8L") + 8, len(x))})
@sample("a.bmp")
def image(path):
    Image.fromarray(RGB).save(path, lossless=True, quality=100, optimize=True)


def bits(path):
    return {path: identity(leaf) for path, leaf in flatten(path).items()}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_changed_byte_fails_or_is_refused_or_holds_no_result(tmp_path, name):
    write, spare = SAMPLES[name]
    write(path := tmp_path / name)
    asserted = tmp_path / name.partition("/")[0]
    content, before = path.read_bytes(), bits(asserted)
    named = {at for places in spare(content).values() for at in places}
    draw = random.Random(0)
    places = sorted(set(range(len(content))) - named)
    assert len(places) >= 20
    unseen = []
    for at in draw.sample(places, min(CHANGES, len(places))):
        changed = bytearray(content)
        changed[at] ^= draw.choice(FLIPS)
        path.unlink()  # HDF5 may remember a file that it has refused
        path.write_bytes(changed)
        try:
            if bits(asserted) == before:
                unseen.append(at)
        except ValueError as error:
            assert f"can't read {asserted}" in str(error)
    assert not unseen
