import json
import pickle

import pytest

from pytest_numgold import load_golden

BOTH = """
def test_array():
    assert_golden({"file": nudged(np.linspace(1, 2, 100), knob("ULPS")), "inline": 1.25})
"""
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 928\n"


def replacing(old, new):
    return lambda content: content.replace(old, new, 1)


def flipping(index):
    return lambda x: x[:index] + bytes([x[index] ^ 4]) + x[index + 1 :]


DAMAGE = {
    "truncated array": ("*.npy", lambda x: x[:-8], "is truncated: 920 bytes of 928"),
    "missing array": ("*.npy", None, "is missing"),
    "flipped bit": ("*.npy", flipping(500), "doesn't fit its digest"),
    "flipped header": ("*.npy", flipping(22), "doesn't fit its digest"),
    "pickle": ("*.npy", lambda x: pickle.dumps(print).ljust(len(x)), "doesn't fit its digest"),
    "array in LFS": ("*.npy", lambda x: POINTER, "git lfs pull"),
    "manifest in LFS": ("test_array.json", lambda x: POINTER, "git lfs pull"),
    "conflict": ("test_array.json", replacing(b"{\n", b"{\n<<<<<<< HEAD\n"), "merge-conflict"),
    "empty manifest": ("test_array.json", lambda x: b"", "not valid JSON"),
    "edited value": ("test_array.json", replacing(b"[1.25]", b"[1.26]"), "don't fit their digest"),
    "edited shape": ("test_array.json", replacing(b"[100]", b"[50, 2]"), "shape or dtype"),
    "another test's": ("test_array.json", replacing(b"::test_array", b"::test_b"), "belongs"),
    "wrong type": ("test_array.json", replacing(b"[100]", b'"100"'), "doesn't fit the format"),
    "unknown dtype": ("test_array.json", replacing(b"float64", b"object"), "dtype"),
    "path as digest": ("test_array.json", replacing(b'"digest": "', b'"digest": "../'), "format"),
    "path as id": ("test_array.json", replacing(b'ment": "', b'ment": "../../'), "format"),
    "deep nesting": ("test_array.json", lambda x: b"[" * 10**6, "nested"),
    "huge manifest": ("test_array.json", lambda x: x + b" " * 2**25, "limit of 32 MiB"),
    "edited environment": ("_environments/*", replacing(b'"cpu"', b'"gpu"'), "digest"),
}

READABLE = ("edited value", "edited shape", "unknown dtype")


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_regen_repairs_it_unless_entries_would_be_lost(project, kind):
    pattern, spoil, words = DAMAGE[kind]
    project.write(BOTH).record("--widths", "1")
    sound = project.stored()
    [file] = project.goldens.rglob(pattern)
    file.write_bytes(spoil(file.read_bytes())) if spoil else file.unlink()
    damaged = project.stored()

    for flags in (["--widths", "1"], ["--widths", "2", "--add-goldens"]):
        project.run(*flags).expect(file.name, words, "--regen-goldens", failed=1)
    assert project.stored() == damaged
    code, output = project.numgold("verify")
    assert (code, file.name in output, words in output) == (1, True, True)

    if pattern == "test_array.json" and kind not in READABLE:
        run = project.run("--regen-goldens", "--widths", "1")
        run.expect(words, "delete it with all its entries", passed=1, errors=1)
        assert project.stored() == damaged
        file.unlink()
        project.record("--widths", "1").expect("added")
    else:
        project.record("--widths", "1").expect("1 repaired")
    assert project.stored() == sound


def test_a_repair_keeps_other_environments(project):
    project.write(BOTH).record("--widths", "1,3")
    sound = project.stored()
    next(project.goldens.rglob("*.npy")).unlink()
    project.record("--widths", "1")
    assert project.stored() == sound


def test_a_large_array_is_read_only_when_it_is_needed(project):
    project.write("def test_array(): assert_golden(np.ones(10**6) + knob('BY'))").record(
        "--widths", "1"
    )
    [file] = project.goldens.rglob("*.npy")
    file.write_bytes(flipping(4 * 10**6)(file.read_bytes()))
    project.run("--widths", "1").expect("1 bitwise", passed=1)
    project.run("--widths", "2").expect("1 of those had the same bits", passed=1)
    project.run("--widths", "2", BY=1e-15).expect("doesn't fit its digest", failed=1)
    with pytest.raises(RuntimeError, match="doesn't fit its digest"):
        load_golden(project.path())


@pytest.mark.parametrize("edit", [1e15, 0])
def test_an_edited_range_does_not_change_the_tolerance(project, edit):
    project.write(BOTH).record("--widths", "1")
    project.edit(lambda data: data["entries"]["#1"]["arrays"][0].update(max=edit))
    project.run("--widths", "2", ULPS=1).expect("a range that its values don't have", failed=1)


@pytest.mark.parametrize("flag", ["-q", "--add-goldens", "--regen-goldens", "--prune-goldens"])
def test_a_newer_format_is_refused_and_left_alone(project, flag):
    project.write(BOTH).record()
    project.path().write_text('{"written_by": "pytest-numgold", "format_version": 5}')
    before = project.stored()
    assert project.run(flag).expect("format version 5", "upgrade pytest-numgold").code == 1
    assert project.stored() == before


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: json.dumps(json.loads(text), sort_keys=True, indent=8).encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
    ids=["CRLF", "reformatted", "BOM", "UTF-16"],
)
def test_resaved_json_is_the_same_golden(project, resave):
    project.write(BOTH).record()
    for file in project.goldens.rglob("*.json"):
        file.write_bytes(resave(file.read_text()))
    before = project.stored()
    project.run().expect("1 bitwise", passed=1)
    project.record("--prune-goldens")
    assert project.stored() == before


def test_ids_and_names_stay_inside_the_folder(project):
    project.write("""
        @pytest.mark.parametrize("text", ["../../../x", "/x", "C:\\\\x", "A", "a", "x" * 190])
        def test_a(text):
            assert_golden(np.ones(99), text)
    """).record("-p", "no:cacheprovider")
    outside = {path.name for path in project.root.iterdir()} - {"goldens", "__pycache__"}
    assert outside == {"pytest.ini", "test_it.py"}
    assert len(list(project.goldens.glob("test_it/*.json"))) == 6


def test_a_link_leads_no_write_outside(project):
    (outside := project.root / "outside").mkdir()
    project.goldens.mkdir()
    (project.goldens / "test_it").symlink_to(outside)
    project.write(BOTH).run("--regen-goldens").expect("leads out of the goldens folder")
    assert not list(outside.iterdir())


def test_an_edited_range_does_not_widen_the_tolerance_of_a_sketch(project):
    project.write("""
        def test_array():
            assert_golden(np.linspace(0, 1, 5000) + knob("BUG"), store="sketch")
    """).record()
    project.edit(lambda data: data["entries"]["#1"]["arrays"][0].update(max=1e9))
    project.run("--golden-mode=tolerance", BUG=1e-4).expect("a range that", failed=1)
