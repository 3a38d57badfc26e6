import json

import pytest

from pytest_numgold import load_golden
from support import ARRAY_TEST, MACHINE_HOOK


@pytest.fixture
def recorded(project):
    project.file("conftest.py", MACHINE_HOOK).write(ARRAY_TEST).record("--widths", "1")
    return project


@pytest.mark.parametrize(
    ("state", "plain", "add", "regen"),
    [
        ({}, "passes", "no change", "no change"),
        ({"ULPS": 1}, "fails", "fails", "replaces"),
        ({"MACHINE": "b"}, "passes", "adds", "adds"),
        ({"MACHINE": "b", "ULPS": 1}, "passes", "adds", "replaces"),
        ({"MACHINE": "b", "SHIFT": 1}, "fails", "fails", "replaces"),
    ],
)
@pytest.mark.parametrize("flag", [None, "--add-goldens", "--regen-goldens"])
def test_the_policy(recorded, flag, state, plain, add, regen):
    expected = {None: plain, "--add-goldens": add, "--regen-goldens": regen}[flag]
    before, [old] = recorded.stored(), recorded.entries().values()

    run = recorded.run("--widths", "1", *filter(None, [flag]), **state)

    [new] = recorded.entries().values()
    assert run.code == (expected == "fails")
    if expected == "adds":
        assert (new["arrays"], new["records"][1:]) == (old["arrays"], old["records"])
    elif expected == "replaces":
        assert new["arrays"] != old["arrays"]
        assert len(new["records"]) == 1
        assert len(recorded.stored_values()) == 2
    else:
        assert recorded.stored() == before


def test_an_added_machine_gets_its_own_bitwise_check(recorded):
    recorded.run("--add-goldens", "--widths", "1", MACHINE="b", ULPS=1).expect("environments only")
    recorded.run("--widths", "1", MACHINE="b", ULPS=1).expect("1 bitwise", passed=1)
    recorded.run("--widths", "1", MACHINE="b").expect("equals the stored reference", failed=1)
    recorded.run("--widths", "1").expect("1 bitwise", passed=1)


def test_add_records_a_missing_golden(project):
    project.write(ARRAY_TEST).run("--add-goldens", "--widths", "1,3").expect("1 added", passed=2)
    assert project.widths() == [1, 3]


def test_a_further_width_only_adds_and_a_replacement_drops_the_rest(recorded):
    recorded.record("--widths", "1,3")
    recorded.record("--widths", "1")
    assert recorded.widths() == [1, 3]
    recorded.record("--widths", "1", SHIFT=0.5).expect(
        "moved beyond tolerance", "moved by up to 0.5", "dropped width 3 on cpu"
    )
    assert recorded.widths() == [1]


def test_the_first_width_is_the_reference(project):
    project.write("def test_array(): assert_golden(nudged(1, width()))").record("--widths", "3,1")
    assert load_golden(project.path())["#1"] == 1 + 3 * 2**-52


@pytest.mark.parametrize("flag", ["--regen-goldens", "--add-goldens"])
def test_recording_again_touches_no_file(recorded, flag):
    def stamps():
        files = (path for path in recorded.goldens.rglob("*") if path.is_file())
        return {path: (path.stat().st_mtime_ns, path.stat().st_ino) for path in files}

    before = stamps()
    recorded.run(flag, "--widths", "1").expect("1 unchanged", passed=1)
    assert stamps() == before


def test_upgrades_do_not_grow_the_manifest(project):
    sizes, recorded = [], project.write(ARRAY_TEST)
    recorded.file("conftest.py", "import solver")
    for version in range(8):
        metadata = f"Name: solver\nVersion: {version}\nRequires-Dist: numpy\n"
        recorded.file(f".{version}/solver-{version}.dist-info/METADATA", metadata)
        recorded.file(f".{version}/solver.py", "")
        recorded.pytester.syspathinsert(recorded.root / f".{version}")
        recorded.run("--add-goldens", "--widths", "1").expect(passed=1)
        sizes.append(sum(map(len, recorded.stored_values().values())))
    assert sizes[-1] == sizes[-4] > sizes[0]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def test_array(): assert_golden(2); assert width() == 1", "failed"),
        ("def test_array(): assert_golden(2); width() == 1 or pytest.skip()", "was skipped"),
        ("def test_array(request): assert_golden(2); request.addfinalizer(lambda: 1/0)", "failed"),
        ("@pytest.mark.xfail\ndef test_array(): assert_golden(2)", "was skipped or is xfail"),
        ("def test_array(): assert_golden(2); width() == 1 or pytest.exit('stop')", "didn't run"),
    ],
)
def test_only_a_test_that_passed_at_every_width_is_written(recorded, source, reason):
    before = recorded.stored()
    run = recorded.write(source).run("--regen-goldens", "--widths", "1,3")
    assert f"not recorded, since it {reason}" in run
    assert recorded.stored() == before


def test_stopping_at_a_failure_records_no_half(project):
    project.write(ARRAY_TEST + "def test_b(): assert 0")
    run = project.run("--regen-goldens", "--widths", "1,3", "-x")
    assert "at every selected width: test_it.py::test_array" in run
    assert not project.goldens.exists()


def test_setup_only_records_nothing(project):
    project.write("@pytest.fixture\ndef f(): assert_golden(1)\ndef test_a(f): pass")
    project.run("--regen-goldens", "--setup-only")
    assert not project.goldens.exists()


def test_recording_deletes_no_golden(project):
    project.write("def test_array(): assert_golden(1, 'a'); assert_golden(2, 'b')").record()
    project.write("def test_array(): assert_golden(3, 'a')")
    project.run("--regen-goldens").expect(
        "numgold rm test_it.py::test_array --entry b", errors=1, passed=1
    )
    assert load_golden(project.path()) == {"a": 1, "b": 2}
    project.record("-o", "golden_strict=false")
    assert load_golden(project.path()) == {"a": 3, "b": 2}


def test_a_spread_is_announced_and_measured_anew(project):
    project.write("def test_array(): assert_golden(1 + (width() > 1) * knob('SPREAD'))")
    project.record("--widths", "1,2")
    project.record("--widths", "1,2", SPREAD=1e-9).expect("now allows 4.2e-09, from the spread")
    project.record("--widths", "1,2").expect("dropped the tolerance")
    assert project.tolerance() is None


def test_two_values_in_one_environment_are_refused(project):
    project.write("""
        from pytest_numgold import thread_width

        def test_a():
            value = nudged(1, width())
            with thread_width(1):
                assert_golden(value)
    """).run("--regen-goldens", "--widths", "1,3", fresh=True).expect("varies from run to run")
    assert not project.goldens.exists()


def test_a_manifest_is_readable_and_says_nothing_of_this_machine(project):
    project.write("def test_array(): assert_golden(np.float32([0.1, -0.0, np.inf]))").record()
    [array] = project.entries()["#1"]["arrays"]
    assert (array["dtype"], array["shape"]) == ("float32", [3])
    assert json.dumps(array["values"]) == '[0.1, "-0.0", "inf"]'
    assert project.root.name.encode() not in b"".join(project.stored().values())


@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "-n", "1"]], ids=["serial", "xdist"])
@pytest.mark.slow
def test_ctrl_c_writes_not_even_the_tests_that_had_passed(recorded, workers):
    before = recorded.stored()
    recorded.write(ARRAY_TEST + "def test_b(): raise KeyboardInterrupt")
    run = recorded.run("--regen-goldens", "--widths", "1", *workers, fresh=True, SHIFT=1)
    assert (run.expect("nothing was written").code, recorded.stored()) == (2, before)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--widths", "1,2", "--lf"],
        ["--lf"],
        ["--widths", "1,2", "-k", "width2"],
        ["--widths", "1,2", "--deselect", "test_it.py::test_array[width=1]"],
        ["--widths", "1,2", "test_it.py::test_array[width=2]"],
        ["test_it.py::test_array[width=2]"],
    ],
    ids=" ".join,
)
def test_a_reference_is_not_replaced_while_a_width_is_deselected(project, arguments):
    project.write("def test_array(): assert_golden(100 / (1 + knob('BUG') * (width() == 2)))")
    project.record("--widths", "1,2")
    before = project.stored()
    project.run("--widths", "1,2", BUG=1).expect(passed=1, failed=1)
    project.run("--regen-goldens", *arguments, BUG=1).expect("left out width 1", passed=1, errors=1)
    assert project.stored() == before


def test_a_deselected_width_does_not_stop_a_new_golden(project):
    project.write(ARRAY_TEST).record("--widths", "1,2", "-k", "width2").expect("1 added")


def test_add_says_how_far_the_new_bits_lie(recorded):
    recorded.run("--add-goldens", "--widths", "2", ULPS=3).expect(
        "the bits at width 2 lie up to 1.33e-15 from the reference, 3 ulps", passed=1
    )
    recorded.run("--add-goldens", "--widths", "3").expect("equal the reference", passed=1)


def test_a_spread_is_not_announced_as_the_tolerance_where_the_test_gives_its_own(project):
    project.write("def test_array(): assert_golden(1.0 + 1e-9 * width(), tol=1e-8)")
    assert "now allows" not in project.record("--widths", "1,2").expect("1 added", passed=2)
