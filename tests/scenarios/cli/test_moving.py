"""Goldens follow tests that are renamed or moved."""

import shutil

import pytest

SOURCE = """
@pytest.mark.parametrize("n", [1, 2])
def test_array(n):
    assert_golden(nudged(np.linspace(n, 9, 100), knob("ULPS")) + knob("SHIFT"))

class TestGroup:
    def test_method(self):
        assert_golden(np.arange(50.0))
"""
WIDTHS = ("--widths", "1,2")


@pytest.fixture
def recorded(project):
    project.write(SOURCE, "suite/test_a.py").record(*WIDTHS)
    return project.commit()


def assert_all_bitwise(project):
    run = project.run(*WIDTHS, "--golden-strict").expect("6 bitwise", passed=6)
    assert "unused" not in run and project.numgold("verify")[0] == 0
    assert len(list(project.goldens.rglob("*.npy"))) == 3


def rename(project, old, new):
    (project.root / new).parent.mkdir(exist_ok=True)
    (project.root / old).rename(project.root / new)


def test_a_file_moved_with_its_goldens(recorded):
    rename(recorded, "suite/test_a.py", "other/test_b.py")
    rename(recorded, "goldens/suite/test_a", "goldens/other/test_b")
    assert_all_bitwise(recorded)
    recorded.run("--prune-goldens", SHIFT=1).expect(passed=1, failed=2)
    assert recorded.numgold("diff")[1].startswith("3 moved to another test\n")
    recorded.write(SOURCE.replace("test_array", "test_new"), "other/test_b.py")
    assert (
        recorded.numgold("mv", "other/test_b.py::test_array", "other/test_b.py::test_new")[0] == 0
    )
    assert_all_bitwise(recorded)


@pytest.mark.parametrize(
    ("file", "edit", "line"),
    [
        (
            "suite/test_a.py",
            ("test_array", "test_b"),
            "suite/test_a.py::test_array suite/test_a.py::test_b",
        ),
        (
            "suite/test_a.py",
            ("TestGroup", "TestB"),
            "TestGroup::test_method suite/test_a.py::TestB::test_method",
        ),
        (
            "suite/test_a.py",
            ("[1, 2]", "[1, 2], ids='xy'"),
            "test_array[1]' 'suite/test_a.py::test_array[x]'",
        ),
        ("test_b.py", ("", ""), "numgold mv suite/test_a.py test_b.py"),
    ],
)
def test_a_missing_golden_prints_the_line_that_moves_it(recorded, file, edit, line):
    (recorded.root / "suite/test_a.py").unlink()
    recorded.write(SOURCE.replace(*edit), file)
    run = recorded.run("--widths", "3", "--prune-goldens").expect(line, "nothing pruned")
    assert "--regen-goldens" not in run
    recorded.paste(run)
    assert_all_bitwise(recorded)
    first, second, *_ = recorded.numgold("diff")[1].splitlines()
    assert first.endswith(" moved to another test") and " -> " in second


def test_a_rename_is_not_guessed_from_other_bits(recorded):
    recorded.write(SOURCE.replace("test_array", "test_b"), "suite/test_a.py")
    run = recorded.run(ULPS=1).expect("there is no golden", passed=1, failed=2)
    assert "numgold mv 'suite" not in run


def test_a_new_test_is_not_given_the_golden_of_a_live_one(recorded):
    recorded.write("def test_b(): assert_golden(np.arange(50.0))", "test_b.py")
    assert "numgold mv" not in recorded.run("test_b.py").expect("--regen-goldens", failed=1)


NUMBERED = """
@pytest.mark.parametrize("x", [np.full(50, float(n)) for n in os.environ["VALUES"]])
def test_array(x):
    assert_golden(x)
"""


@pytest.mark.parametrize(("values", "failed"), [("0123", 1), ("23", 0), ("321", 0), ("231", 0)])
def test_numbered_ids_that_shifted(project, values, failed):
    project.write(NUMBERED).record(VALUES="123")
    project.paste(project.run(VALUES=values).expect("numbered ids have shifted"))
    run = project.run(VALUES=values)
    if failed:  # the new value, which now has no golden
        run.expect("there is no golden", "FAILED test_it.py::test_array[x0]")
    run.expect(passed=len(values) - failed, failed=failed)
    assert len(list(project.goldens.rglob("*.npy"))) == 3


@pytest.mark.parametrize(
    ("old", "new", "file", "edit"),
    [
        ("suite", "deep/er", "deep/er/test_a.py", ("", "")),
        ("suite/test_a.py", "other", "other/test_a.py", ("", "")),
        (
            "./suite/test_a.py::TestGroup",
            "suite/test_a.py::TestB",
            "suite/test_a.py",
            ("TestGroup", "TestB"),
        ),
        (
            "suite/test_a.py::test_array[2][width=1]",
            "suite/test_a.py::test_array[2.0]",
            "suite/test_a.py",
            ("2]", "2.0]"),
        ),
    ],
)
@pytest.mark.parametrize("goldens_first", [False, True])
def test_mv(recorded, old, new, file, edit, goldens_first):
    def move_goldens():
        code, output = recorded.numgold("mv", old, new)
        assert code == 0, output

    if goldens_first:
        move_goldens()
    shutil.rmtree(recorded.root / "suite")
    recorded.write(SOURCE.replace(*edit), file)
    if not goldens_first:
        move_goldens()
    assert_all_bitwise(recorded)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["::test_array[1]", "::test_array[2]"], "already has a golden"),
        (["::test_array[1]", "::a", "::test_array[2]", "::a"], "the same target"),
        (["::test_array[1]", "::a", "::test_typo", "::b"], "found no goldens"),
        (["::test_arr", "::b"], "found no goldens"),
        (["::test_array", "::b[1]"], "can't name one"),
        (["::test_array", ""], "both be ids"),
        (["::test_array"], "pairs"),
    ],
    ids=str,
)
def test_mv_moves_nothing_unless_it_can_move_all(recorded, arguments, words):
    before = recorded.stored()
    code, output = recorded.numgold("mv", *(f"suite/test_a.py{x}" for x in arguments))
    assert (code, words in output, recorded.stored()) == (2, True, before)


def test_the_line_works_for_a_folder_named_on_the_command_line(project):
    folder = ("-o", "golden_dir=elsewhere")
    project.write(SOURCE).record(*folder)
    project.paste(project.write(SOURCE.replace("test_array", "test_b")).run(*folder))
    project.run(*folder).expect("3 bitwise", passed=3)


@pytest.mark.parametrize(
    ("value", "is_unstable"),
    [("repr(object())", True), ("__file__", True), ("'/api/users'", False), ("'0xff a/b'", False)],
)
def test_an_id_that_will_not_last_is_warned_of(project, value, is_unstable):
    source = f"@pytest.mark.parametrize('x', [{value}])\ndef test_x(x): assert_golden(1)"
    assert ("an address or an absolute path" in project.write(source).record()) == is_unstable


@pytest.mark.parametrize("obstacle", ["missing array", "full disk"])
def test_all_goldens_move_or_none(project, monkeypatch, obstacle):
    project.write(
        "".join(f"def test_{n}(): assert_golden(np.ones(9{n}))\n" for n in range(3))
    ).record()
    if obstacle == "missing array":
        next(project.goldens.rglob("test_2.*.npy")).unlink()
    else:
        real = shutil.copyfile
        monkeypatch.setattr(
            shutil, "copyfile", lambda old, new: real(old, new + "/" * ("test_2" in str(old)))
        )
    before = project.stored()
    assert project.numgold("mv", "test_it.py", "test_other.py")[0] != 0
    assert project.stored() == before


@pytest.mark.parametrize(
    ("old", "new", "file"),
    [("v1.0", "legacy", "legacy/test_a.py"), ("v1.0/test_a.py", "v2.0/", "v2.0/test_a.py")],
)
def test_a_folder_with_a_dot(project, old, new, file):
    project.write("def test_x(): assert_golden(1)", "v1.0/test_a.py").record()
    shutil.rmtree(project.root / "v1.0")
    assert project.numgold("mv", old, new)[0] == 0
    project.write("def test_x(): assert_golden(1)", file).run().expect("1 bitwise", passed=1)
