"""One golden for several values of a parameter."""

import pytest

CASES = """
@pytest.mark.golden(across="kind")
@pytest.mark.parametrize("size", [100])
@pytest.mark.parametrize("kind", ["plain", "fused", "single"])
def test_array(kind, size):
    if kind == os.environ.get("SKIP"):
        pytest.skip()
    x = nudged(np.linspace(1, 2, size), (kind == "fused") + knob(f"ULPS_{kind}"))
    x = x + knob(f"SHIFT_{kind}") + knob("SHIFT")
    assert_golden(x.astype(os.environ.get("NARROW", "f4") if kind == "single" else "f8"))
"""
ONE = ("--widths", "1")


@pytest.fixture
def recorded(project):
    project.write(CASES).record(*ONE)
    return project


def cases_of(project):
    return sorted(record["case"] for record in project.entries()["#1"]["records"])


def test_the_array_is_stored_once_and_each_case_is_bitwise(recorded):
    assert len(list(recorded.goldens.rglob("*.npy"))) == 1
    assert '"test": "test_it.py::test_array[100]"' in recorded.path().read_text()
    run = recorded.run(*ONE, "--golden-strict", "--prune-goldens")
    run.expect("3 bitwise", "no golden is proven unused", passed=3)
    recorded.run(*ONE, ULPS_fused=-1).expect("test_array[fused-100]", passed=2, failed=1)


def test_each_case_has_the_coarser_tolerance_and_keeps_its_dtype(recorded):
    recorded.run("--widths", "2", SHIFT_single=1e-6).expect(passed=3)
    recorded.run("--widths", "2", SHIFT_single=1e-4).expect(passed=2, failed=1)
    recorded.run("--widths", "2", SHIFT_fused=1e-6).expect(passed=2, failed=1)
    recorded.run("--widths", "2", NARROW="f2").expect("has dtype float16", passed=2, failed=1)


@pytest.mark.parametrize("workers", [(), ("-p", "xdist", "-n", "2")])
def test_a_case_that_disagrees_is_not_recorded(project, workers):
    run = project.write(CASES).run("--regen-goldens", *workers, SHIFT_fused=1e-6)
    run.expect(
        "teardown of test_array[fused-100]",
        "'fused' disagrees with the case 'plain'",
        passed=3,
        errors=1,
    )
    assert not project.stored()


@pytest.mark.parametrize("kind", ["plain", "fused"])
def test_a_skipped_case_keeps_its_records(recorded, kind):
    before = recorded.stored()
    recorded.record(*ONE, "--prune-goldens", "--golden-strict", SKIP=kind).expect(
        passed=2, skipped=1
    )
    assert recorded.stored() == before


def test_a_case_joins_later(project):
    project.write(CASES).record(*ONE, SKIP="fused")
    project.run(*ONE).expect("this case isn't recorded", passed=3)
    project.run("--add-goldens", "-k", "fused", *ONE, SHIFT_fused=1e-6).expect(
        failed=1, deselected=2
    )
    project.run("--add-goldens", "-k", "fused", *ONE).expect("for fused", passed=1, deselected=2)
    project.run(*ONE).expect("3 bitwise", passed=3)


def test_only_the_first_case_replaces_the_reference(recorded):
    before = recorded.stored()
    run = recorded.run("--regen-goldens", "test_it.py::test_array[fused-100]", *ONE, SHIFT=1)
    run.expect("where the case 'plain' runs too", passed=1, errors=1)
    assert recorded.stored() == before

    recorded.record(*ONE, "-k", "fused", ULPS_fused=2)
    assert cases_of(recorded) == ["fused", "plain", "single"]
    recorded.run(*ONE, ULPS_fused=2).expect("3 bitwise", passed=3)

    recorded.record(*ONE, SHIFT=1, SKIP="single").expect("dropped width 1 on cpu for single")
    assert cases_of(recorded) == ["fused", "plain"]


def test_a_failing_case_holds_back_the_others(project):
    project.write(CASES + "    assert kind != 'single'")
    project.run("--regen-goldens").expect("not recorded", passed=2, failed=1)
    assert not project.stored()


def test_accepting_and_the_base_go_by_case(recorded):
    recorded.commit().write(CASES.replace('(kind == "fused")', '2 * (kind == "fused")'))
    against = ("--widths", "2", "--golden-against", "main")
    recorded.run(*against).expect("the code moved the bits", passed=2, failed=1)
    recorded.run(*ONE, "--accept-goldens").expect(passed=3)
    recorded.run(*ONE).expect("3 bitwise", passed=3)


@pytest.mark.parametrize(
    ("marks", "across", "goldens"),
    [
        ("@pytest.mark.parametrize('a,b', [('x', 1), ('y', 1), ('x', 2)])", "'a'", ["[1]", "[2]"]),
        (
            "@pytest.mark.parametrize('a,b', [('x', 1), ('y', 2)], ids=['p', 'q'])",
            "['a', 'b']",
            [""],
        ),
        (
            "@pytest.fixture(params='xy')\ndef a(): ...\n@pytest.mark.parametrize('b', ['u-v'])",
            "'a'",
            ["[u-v]"],
        ),
    ],
)
def test_ways_to_parametrize(project, marks, across, goldens):
    source = f"{marks}\n@pytest.mark.golden(across={across})\ndef test_x(a, b): assert_golden(1.5)"
    project.write(source).record()
    shown = [line for line in project.numgold("show")[1].splitlines() if "::" in line]
    assert shown == [f"test_it.py::test_x{suffix}" for suffix in goldens]


def test_an_unknown_parameter(project):
    project.write(CASES.replace('across="kind"', 'across="device"'))
    project.run("--regen-goldens").expect("names 'device'", "kind, size", errors=3)


def test_a_marker_of_the_module_passes_over_other_tests(project):
    project.write("pytestmark = pytest.mark.golden(across='a')\ndef test_x(): assert_golden(1)")
    project.record().expect("1 added", passed=1)
