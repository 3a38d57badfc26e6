"""Every release must open the goldens of every earlier format."""

import runpy
import shutil
from pathlib import Path

import pytest

from pytest_numgold import load_golden
from pytest_numgold.environment.fields import environment_id
from pytest_numgold.environment.reading import read_environment
from pytest_numgold.store import jsontext
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.walk import flatten

FORMATS = Path(__file__).parents[2] / "formats"
# How many tests and checks each frozen project has.
SIZES = {
    "1": (5, 12),
    "2": (10, 16),
    "2-measured": (5, 5),
    "2-labelled": (6, 6),
    "3": (5, 6),
    "3-whole": (6, 8),
    "4": (4, 4),
}
LIBRARIES = {
    "2-labelled": "xarray dask.array",
    "3-whole": """
        astropy.io.fits dask.array h5py netCDF4 PIL.Image pyarrow.parquet safetensors.numpy xarray
        zarr
    """,
    "4": """
        astropy.io.fits dask.array h5py netCDF4 PIL.Image pyarrow.parquet safetensors.numpy scipy.io
        tifffile xarray zarr
    """,
}
SHOWN = {
    "1": ["tolerance: 1.5e-09 (tol=1e-09, floor=1)"],
    "2": ["tolerance: 1.5e-09 (tol=1e-09, floor=1)"],
    "2-measured": ["in [0, :]", "tolerance for float32", "from before an accepted change"],
    "2-labelled": ["sketch"],
    "3": ["sketch", "up_to.order(axis=0)"],
    "3-whole": ["['a.h5']"],
    "4": ["['a.tif']"],
}


@pytest.fixture(params=SIZES)
def version(request):
    return request.param


def import_labelled_types():
    """Outside the run, after which pytester would forget them. xarray loads dask."""
    pytest.importorskip("xarray")
    pytest.importorskip("dask.array")


@pytest.fixture
def libraries(version):
    """They are imported before pytester starts, which forgets later ones. Not all load twice."""
    for name in LIBRARIES.get(version, "").split():
        pytest.importorskip(name)


@pytest.fixture
def frozen(libraries, project, version):
    shutil.copytree(FORMATS / version, project.root, dirs_exist_ok=True)
    return project.ini("")


@pytest.mark.parametrize("mode", ["auto", "bitwise", "tolerance"])
def test_checks(frozen, version, mode):
    tests, checks = SIZES[version]
    run = frozen.run("--golden-mode", mode, "--golden-strict")
    assert "unused" not in run.expect(f"{checks} checks", passed=tests)


@pytest.mark.parametrize("version", ["1", "2"])
def test_loads_whole(version):
    values = runpy.run_path(str(FORMATS / version / "test_frozen.py"))["VALUES"]
    loaded = load_golden(FORMATS / version / "goldens" / "test_frozen" / "test_values.json")
    expected = {n + path: leaf for n, x in values.items() for path, leaf in flatten(x).items()}
    assert loaded.keys() == expected.keys()
    for name in (name for name in loaded if loaded[name].size):
        assert identity(flatten(loaded[name])[""]) == identity(expected[name])


def test_verifies_shows_and_takes_a_new_environment(frozen, version):
    def arrays():
        manifests = sorted(frozen.goldens.glob("test_frozen/*.json"))
        return [
            {k: v.tobytes() for k, v in load_golden(x).items() if v.dtype != object}
            for x in manifests
        ]

    assert frozen.numgold("verify")[0] == 0
    for text in SHOWN[version]:
        assert text in frozen.numgold("show")[1]
    before = arrays()
    frozen.run("--add-goldens", "--widths", "5").expect(
        "environments only", passed=SIZES[version][0]
    )
    assert arrays() == before
    assert frozen.numgold("verify")[0] == 0
    frozen.run("--widths", "5").expect(passed=SIZES[version][0])


@pytest.mark.parametrize("version", ["1"])
def test_format_1_keeps_its_bitwise_checks_and_is_rewritten_only_where_it_must_be(frozen):
    """As if this machine had recorded them: the values are exact, so their bits are the same."""
    here = read_environment(set())
    identifier = environment_id(here)
    (frozen.goldens / "_environments" / f"{identifier}.json").write_bytes(jsontext.dump(here))

    def move_here(data):
        for entry in data["entries"].values():
            for record in entry.get("records", [])[:1]:
                record["environment"] = identifier

    for manifest in frozen.goldens.glob("test_frozen/*.json"):
        frozen.edit(move_here, manifest.stem)
    before = frozen.stored()

    frozen.run().expect("12 checks: 11 bitwise", passed=5)
    frozen.run("--add-goldens").expect(passed=5)
    assert frozen.stored() == before
    # Only the sketches and the units of time are stored otherwise today.
    frozen.record().expect(": 3 converted, 12 unchanged", passed=5)
    rewritten = {name for name, content in before.items() if frozen.stored().get(name) != content}
    assert all("test_trace." in name or "test_values." in name for name in rewritten)
    source = (frozen.root / "test_frozen.py").read_text(encoding="utf-8")
    frozen.file("test_frozen.py", source.replace("(1.5,", "(np.nextafter(1.5, 2),"))
    frozen.run().expect("failed the bitwise check", passed=4, failed=1)


@pytest.mark.parametrize("version", ["1"])
def test_a_labelled_type_keeps_passing_until_it_is_recorded_again(frozen):
    """Format 1 stored a labelled array as its numbers, just as it stored a plain one."""
    import_labelled_types()
    source = (frozen.root / "test_frozen.py").read_text(encoding="utf-8")
    labelled = "import os, xarray\n" + source.replace(
        "(1.5,", "(xarray.DataArray(1.5, {'lat': int(os.environ.get('LAT', 0))}),"
    )
    frozen.file("test_frozen.py", labelled)
    frozen.run("--golden-strict", LAT=1).expect("adds the other parts", passed=5)
    frozen.run("--add-goldens").expect("adds the other parts", passed=5)
    frozen.record()
    frozen.run(LAT=1).expect("['lat']", passed=4, failed=1)


@pytest.mark.parametrize("version", ["2-measured"])
@pytest.mark.parametrize(("row", "passes"), [(0, True), (1, False)])
def test_a_region_still_covers_only_its_own_elements(frozen, row, passes):
    source = (frozen.root / "test_frozen.py").read_text(encoding="utf-8")
    moved = f"large) - large + 1e-7 * (np.arange(10) == {row})[:, None])"
    frozen.file("test_frozen.py", source.replace("large) - large)", moved))
    frozen.run("--golden-mode=tolerance").expect(passed=4 + passes, failed=1 - passes)


@pytest.mark.parametrize("version", ["2-labelled", "3"])
def test_every_frozen_golden_still_sees_a_small_change(frozen, version):
    source = (frozen.root / "test_frozen.py").read_text(encoding="utf-8")
    for old, new in (("41) / 7", "41) / 7.1"), ("/ 7000", "/ 7001"), ("3.9 *", "3.90001 *")):
        source = source.replace(old, new)
    frozen.file("test_frozen.py", source)
    # Format 2 stored nothing of a frame under ignore="data" but its labels.
    blind = version == "2-labelled"
    frozen.run("--golden-mode=tolerance").expect(passed=blind, failed=SIZES[version][0] - blind)


@pytest.mark.parametrize("version", ["3-whole"])
def test_adding_the_parts_that_a_golden_lacks_is_no_move(frozen):
    source = (frozen.root / "test_frozen.py").read_text(encoding="utf-8")
    checked = frozen.run("--golden-mode=bitwise", "--golden-strict").expect(passed=6)
    assert checked.text.count("--regen-goldens adds the other parts") == 1
    frozen.commit()

    recorded = frozen.record("--golden-mode=bitwise").expect(" converted", passed=6)
    for summary in (recorded.text, frozen.numgold("diff")[1]):
        assert "8 converted" in summary and "moved" not in summary
    assert "adds the other parts" not in frozen.run().expect("8 bitwise", passed=6).text
    frozen.file("test_frozen.py", source.replace("3 * FEW, 3", "4 * FEW, 3"))
    frozen.run().expect("['_weights']", passed=4, failed=2)

    # A move in the same recording is still named, in the parts that the old golden had.
    frozen.git("checkout", "--", "goldens")
    frozen.file("test_frozen.py", source.replace('FEW, "model"', '2 * FEW, "model"'))
    assert "is gone" not in frozen.record().expect("2 moved beyond", "['grid'] moved").text
