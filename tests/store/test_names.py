import re
from pathlib import PureWindowsPath

from hypothesis import given
from hypothesis import strategies as st

from pytest_numgold.store.names import array_path, manifest_path

awkward = st.sampled_from(
    ["..", "CON", "nul", "a", "A", "a.py", "a.json", "_environments", "C:", ""]
)
parts = awkward | st.text().filter(lambda text: "/" not in text and ":" not in text)
keys = st.builds(
    lambda folders, test: f"{'/'.join(folders)}::{test}",
    st.lists(parts, min_size=1, max_size=3).filter(lambda x: not x[-1].endswith(":")),
    awkward | st.text(),
)


def test_names_are_readable():
    assert manifest_path("tests/test_a.py::test_b") == "tests/test_a/test_b.json"
    assert re.fullmatch(
        r"test_a/TestB-test_c-cuda-3\.\w{12}\.json",
        manifest_path("test_a.py::TestB::test_c[cuda-3]"),
    )


@given(keys)
def test_paths_are_short_legal_on_windows_and_inside(key):
    path = array_path(manifest_path(key), "0" * 32)
    assert not PureWindowsPath(path).anchor
    for part in path.split("/"):
        assert re.fullmatch(r"\w[\w.-]{0,115}", part, re.ASCII)
        assert not re.fullmatch(r"con|prn|aux|nul|com\d|lpt\d", part.split(".")[0].lower())


@given(st.sets(keys, min_size=2))
def test_paths_never_collide_even_ignoring_case(some):
    every = some | {key.swapcase() for key in some} | {key + "x" * 300 for key in some}
    assert len({manifest_path(key).lower() for key in every}) == len(every)
