import pytest

from support import ARRAY_TEST


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--widths", "0"], "from 1 to 256"),
        (["--widths", "9999"], "from 1 to 256"),
        (["--widths", "a"], "whole numbers, such as 1,8"),
        (["--widths", "1.5"], "whole numbers"),
        (["--widths", ""], "at least one"),
        (["--golden-repeat", "0"], "at least 1"),
        (["--golden-report", "report.txt"], ".html or .json"),
        (["--regen-goldens", "--add-goldens"], "not both"),
        (["-o", "golden_widths=one"], "golden_widths is 'one'"),
        (["-o", "golden_floor=-1"], "not negative"),
        (["-o", "golden_floor=0,5"], "a number such as"),
        (["-o", "golden_tolerances=1e-5"], "expected dtype=tolerance"),
        (["-o", "golden_tolerances=float32=nan"], "finite"),
        (["-o", "golden_dir=."], "a folder of its own"),
    ],
)
def test_bad_options(project, arguments, words):
    assert project.write(ARRAY_TEST).run(*arguments).expect(words).code == 4


@pytest.mark.parametrize("widths", ["1, 3", "1,3,3", " 1 3 ", "1,3,"])
def test_widths_as_people_type_them(project, widths):
    project.write(ARRAY_TEST).record("--widths", widths).expect(passed=2)
    assert project.widths() == [1, 3]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "tox.ini",
            "[pytest]\ngolden_dir = my data/g  # kept in git\ngolden_widths = 1, 3\n"
            "golden_tolerances =\n  float32: 1\n  float64: 1e-3\n",
        ),
        (
            "pyproject.toml",
            '[tool.pytest.ini_options]\ngolden_dir = "my data/g"\ngolden_widths = [1, 3]\n'
            "golden_tolerances = {float64 = 1e-3}\ngolden_floor = 0.5\n",
        ),
        pytest.param(
            "pyproject.toml",
            '[tool.pytest]\ngolden_dir = "my data/g"\ngolden_widths = [1, 3]\n'
            "golden_tolerances = {float64 = 1e-3}\ngolden_floor = 1\n",
            marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML"),
        ),
    ],
    ids=["ini", "ini in TOML", "native TOML"],
)
def test_settings_as_people_write_them(project, name, text):
    project.without_settings().file(name, text).write(ARRAY_TEST)
    project.record("-o", "golden_calibrate=false").expect(passed=2)
    project.run("--widths", "2", SHIFT=1e-4).expect(passed=1)
    assert (project.root / "my data/g/test_it/test_array.json").exists()
    assert project.numgold("verify") == (0, "1 manifest, 1 array: all sound\n")


def test_no_flag_eats_the_path(project):
    project.write(ARRAY_TEST, "a/test_a.py").write(ARRAY_TEST, "b/test_b.py")
    project.run("--regen-goldens", "a").expect(passed=1)


@pytest.mark.parametrize("flag", ["--golden-report", "--golden-against", "--golden-review"])
def test_a_value_that_pytest_takes_for_a_path_to_tests_is_refused(project, flag, tmp_path_factory):
    (path := tmp_path_factory.mktemp("out") / "file.json").touch()
    run = project.write("def test_plain(): pass").run(flag, path)
    assert run.expect("Join the flag and its value", f"{flag}={path}").code == 4


def test_a_path_that_leaves_the_settings_in_force_is_accepted(project, tmp_path_factory):
    (path := tmp_path_factory.mktemp("out") / "report.json").touch()
    project.ini("golden_widths = 1,2").write("def test_plain(): pass").file("inside.json", "")
    project.run(f"--golden-report={path}").expect(passed=2)
    project.run("--golden-report", "inside.json").expect(passed=2)
    project.run("-c", "pytest.ini", "--golden-report", path).expect(passed=2)


def test_a_report_does_not_replace_its_own_base(project):
    project.write(ARRAY_TEST).record("--golden-report=base.json")
    before = (project.root / "base.json").read_bytes()
    run = project.run("--golden-against=base.json", "--golden-report=goldens/../base.json")
    assert run.expect("which is the base").code == 4
    assert (project.root / "base.json").read_bytes() == before
