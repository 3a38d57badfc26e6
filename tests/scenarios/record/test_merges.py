"""Real git merges of what two branches did to the goldens."""

import itertools

import pytest

from support import ARRAY_TEST

pytestmark = pytest.mark.slow


VALUE = "def test_value(): assert_golden({{'a': {} + knob('SHIFT'), 'b': 2., 'c': np.ones(99)}})"
OLD, NEW = 1.0, 100.0


def regen(project, side):
    project.write(VALUE.format(NEW), "test_value.py").record("--widths", "1", "test_value.py")


def add(project, side):
    assert project.run("--add-goldens", "--widths", 5 + side).code == 0


def prune(project, side):
    (project.root / "test_spare.py").unlink()
    project.run("--prune-goldens", "--widths", "1").expect("deleted")


def new_test(project, side):
    name = f"test_new{side}.py"
    project.write("def test_new(): assert_golden(7.0)", name).record("--widths", "1,4", name)


@pytest.mark.parametrize(
    "steps",
    list(itertools.combinations_with_replacement([regen, add, prune, new_test], 2)),
    ids=lambda steps: "-".join(step.__name__ for step in steps),
)
def test_after_a_merge_the_right_value_passes_and_no_other(project, steps):
    project.write(VALUE.format(OLD), "test_value.py").write(ARRAY_TEST, "test_spare.py")
    project.record("--widths", "1,4")
    project.commit().git("branch", "other")
    for side, step in enumerate(steps):
        step(project, side)
        project.commit().git("checkout", "main" if side else "other")
    if project.git("merge", "other", check=False).returncode:
        conflicts = project.git("diff", "--name-only", "--diff-filter=U").stdout.split()
        assert add in steps
        assert all(name.endswith(".json") for name in conflicts)
        for name in conflicts:  # as the docs advise: the side that changed the test
            keep = "--theirs" if steps[1] is prune else "--ours"
            if project.git("checkout", keep, name, check=False).returncode:
                project.git("rm", name)

    widths = ("--widths", "1,4,5,6")
    assert project.run(*widths).code == 0
    wrong = OLD - NEW if regen in steps else 1
    project.run(*widths, "test_value.py", SHIFT=wrong).expect(failed=4)
    assert project.run(*widths, "--add-goldens").code == 0
    assert project.numgold("verify")[0] == 0


def test_a_record_of_another_reference_gives_the_tolerance_and_a_notice(project):
    project.write(ARRAY_TEST).record("--widths", "1,2")
    stale = project.entries()["#1"]["records"][1]
    project.record("--widths", "1", SHIFT=1)
    project.edit(lambda data: data["entries"]["#1"]["records"].append(stale))

    project.run("--widths", "2").expect("failed the tolerance check", failed=1)
    project.run("--widths", "2", "--golden-mode", "bitwise").expect(failed=1)
    project.run("--widths", "2", "--golden-strict", SHIFT=1).expect("another reference", passed=1)
    code, output = project.numgold("verify")
    assert (code, "at width 2 on cpu that was checked against another" in output) == (1, True)
    project.run("--widths", "2", "--add-goldens", SHIFT=1).expect(passed=1)
    project.run("--widths", "1,2", SHIFT=1).expect("2 bitwise", passed=2)


def test_a_missing_environment_costs_only_its_own_bitwise_check(project):
    project.write(ARRAY_TEST).record("--widths", "1,2")
    sound, record = project.stored(), project.entries()["#1"]["records"][1]
    (project.goldens / "_environments" / f"{record['environment']}.json").unlink()

    project.run("--widths", "1,2").expect("1 bitwise, 1 by tolerance", "is missing", passed=2)
    project.run("--widths", "2", SHIFT=1).expect(failed=1)
    assert project.numgold("verify")[0] == 1
    project.record("--widths", "1")
    assert project.widths() == [1, 2]
    project.record("--widths", "1,2")
    assert project.stored().keys() == sound.keys()
    project.run("--widths", "1,2").expect("2 bitwise", passed=2)


def test_no_recording_deletes_an_environment(project):
    project.write(ARRAY_TEST).record("--widths", "1,2")
    environments = set((project.goldens / "_environments").iterdir())
    project.record("--widths", "3", "--prune-goldens", SHIFT=1).expect("dropped width")
    assert set((project.goldens / "_environments").iterdir()) > environments
