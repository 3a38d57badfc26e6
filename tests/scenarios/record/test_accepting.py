import pytest

from support import ARRAY_TEST, MACHINE_HOOK

ACCEPT = ("--accept-goldens", "--widths=1")


@pytest.fixture
def recorded(project):
    project.file("conftest.py", MACHINE_HOOK).write(ARRAY_TEST).record("--widths=1")
    project.run("--add-goldens", "--widths=1", MACHINE="b", ULPS=1).expect(passed=1)
    return project.commit()


def test_new_bits_become_the_record_and_the_reference_stays(recorded):
    arrays = recorded.entries()["#1"]["arrays"]
    recorded.run("--widths=1", ULPS=2).expect("--accept-goldens", "a real bug can be", failed=1)
    recorded.run(*ACCEPT, ULPS=2).expect("1 accepted", "2 ulps", passed=1)

    assert recorded.entries()["#1"]["arrays"] == arrays
    assert recorded.git("status", "--short").stdout == " M goldens/test_it/test_array.json\n"
    recorded.run("--widths=1", ULPS=2).expect("1 bitwise", passed=1)
    recorded.run("--widths=1").expect("failed the bitwise check", failed=1)
    accepted = recorded.stored()
    recorded.run(*ACCEPT, ULPS=2).expect("1 unchanged", passed=1)
    assert recorded.stored() == accepted


def test_another_machine_gets_the_tolerance_until_it_is_recorded_again(recorded):
    recorded.run(*ACCEPT, ULPS=2).expect(passed=1)
    there = {"MACHINE": "b", "ULPS": 3}
    recorded.run("--widths=1", MACHINE="b", ULPS=1).expect("1 bitwise", passed=1)
    recorded.run("--widths=1", **there).expect("a change was accepted since", passed=1)
    recorded.run("--widths=1", **there, SHIFT=1).expect(failed=1)
    recorded.run("--add-goldens", "--widths=1", **there).expect(passed=1)
    recorded.run("--widths=1", MACHINE="b", ULPS=1).expect("failed the bitwise check", failed=1)


def test_accepting_unmoved_bits_keeps_every_bitwise_check(recorded):
    recorded.run(*ACCEPT).expect("1 accepted", passed=1)
    recorded.run("--widths=1", MACHINE="b", ULPS=3).expect("failed the bitwise check", failed=1)


def test_nothing_beyond_the_tolerance_is_accepted_even_in_steps(recorded):
    recorded.run(*ACCEPT, SHIFT=1.5e-11).expect(passed=1)
    before = recorded.stored()
    assert "--accept-goldens" not in recorded.run("--widths=1", SHIFT=3e-11).expect(failed=1)
    recorded.run(*ACCEPT, SHIFT=3e-11).expect("beyond tolerance", failed=1)
    recorded.write("def test_new(): assert_golden(1)").run(*ACCEPT).expect("no golden", failed=1)
    assert recorded.stored() == before


def test_known_bits_pass_elsewhere_without_reading_the_array(project):
    project.write("def test_array(): assert_golden(nudged(np.ones(2**18), knob('ULPS')))").record()
    [array] = project.goldens.rglob("*.npy")
    array.write_bytes(array.read_bytes()[:-1] + b"x")
    project.run("--widths=7").expect("1 of those had the same bits", passed=1)
    project.run("--widths=7", ULPS=1).expect("damaged golden", failed=1)


def test_known_bits_dont_outlast_a_tighter_tolerance(recorded):
    recorded.run("--widths=1", MACHINE="c", ULPS=1).expect("had the same bits", passed=1)
    recorded.write(ARRAY_TEST.replace('"SHIFT"))', '"SHIFT"), tol=0)'))
    recorded.run("--widths=1", MACHINE="c", ULPS=1).expect(failed=1)
