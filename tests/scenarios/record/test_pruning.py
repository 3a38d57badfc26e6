import pytest

KEPT = "def test_kept(): assert_golden(1)\n"
OLD = "def test_old(): assert_golden(np.ones(99))\n"
ENTRIES = (
    "def test_array(): assert_golden(1, 'a'); knob('ALL') and assert_golden(np.ones(99), '{}')"
)


def assert_keeps(project, *arguments, code=0, **variables):
    before = project.stored()
    run = project.run("--prune-goldens", *arguments, **variables)
    assert project.stored() == before
    assert "deleted" not in run
    assert run.code == code, run
    return run


@pytest.fixture
def stale(project):
    """Has a golden whose function is gone."""
    project.write(KEPT + OLD).record()
    return project.write(KEPT + "# test_old was here")


def test_a_plain_run_reports_and_prune_deletes(stale):
    before = stale.stored()
    stale.run().expect("1 unused", "test_it.py::test_old (its function is gone)", passed=1)
    assert stale.stored() == before
    stale.run("--prune-goldens").expect("deleted test_it.py::test_old", ".npy", passed=1)
    assert stale.stored() == {k: v for k, v in before.items() if "test_old" not in k}


def test_a_file_that_is_gone(project):
    project.write(KEPT, "a/test_a.py").write(OLD, "b/test_b.py").record()
    (project.root / "b/test_b.py").unlink()
    assert_keeps(project, "a")
    project.run("--prune-goldens").expect("b/test_b.py::test_old (its file is gone)")
    assert not (project.goldens / "b").exists()


def test_an_entry_that_the_test_passed_without_is_left_to_the_user(project):
    project.write(ENTRIES.format("-b c")).record(ALL=1)
    project.paste(assert_keeps(project, code=1))
    assert list(project.entries()) == ["a"]
    assert not list(project.goldens.rglob("*.npy"))
    project.paste(assert_keeps(project.write("def test_array(): pass"), code=1))
    assert project.stored_values() == {}


def test_a_parameter_that_is_gone_is_left_to_the_user(project):
    source = "@pytest.mark.parametrize('n', {})\ndef test_a(n): assert_golden(n)"
    project.write(source.format([1, "it's $(x)"])).record()
    project.paste(assert_keeps(project.write(source.format([1]))))
    assert len(project.stored_values()) == 1
    assert "numgold rm" not in project.run().expect("1 bitwise", passed=1)


def test_a_file_outside_a_sparse_checkout_is_not_gone(project):
    project.write(KEPT, "a/test_a.py").write(OLD, "b/test_b.py").record()
    project.commit().git("sparse-checkout", "set", "a", "goldens")
    assert not (project.root / "b/test_b.py").exists()
    assert_keeps(project)


def test_a_method_that_moved_to_another_class(project):
    method = "    def test_a(self): assert_golden(1)\n"
    project.write(f"class TestA:\n{method}    def test_b(self): pass").record()
    project.write(f"class TestA:\n    def test_b(self): pass\nclass TestB:\n{method}")
    project.record("--prune-goldens").expect("deleted test_it.py::TestA::test_a", "1 added")


@pytest.mark.parametrize(
    "arguments",
    [
        ["-k", "kept"],
        ["-m", "not slow"],
        ["-x"],
        ["--lf"],
        ["--ignore", "other"],
        ["--deselect", "other"],
        ["test_it.py::test_kept"],
        ["--setup-only"],
        ["--collect-only"],
    ],
    ids=" ".join,
)
def test_a_partial_run_prunes_nothing_and_says_why(stale, arguments):
    assert "nothing pruned: this run used" in assert_keeps(stale, *arguments)


@pytest.mark.parametrize("arguments", [[], ["--continue-on-collection-errors"]])
def test_a_collection_error_prunes_nothing(stale, arguments):
    stale.file("test_broken.py", "import nowhere")
    assert "collection error" in assert_keeps(stale, *arguments, code=1 if arguments else 2)


@pytest.mark.parametrize(
    "source",
    [
        "def test_old(): pytest.skip()",
        "def test_old(): assert 0",
        "@pytest.mark.xfail\ndef test_old(): pass",
        "pytest.importorskip('nowhere')",
        "if knob('GPU'):\n    def test_old(): assert_golden(1)",
        "if knob('GPU'):\n    from elsewhere import test_old",
        "if knob('GPU'):\n    @expand([1])\n    def test(x): assert_golden(x)",
        "for name in []:\n    globals()[name] = print",
    ],
)
def test_a_test_that_did_not_run_through_keeps_its_golden(project, source):
    project.write(KEPT + OLD).record()
    code = 1 if "assert 0" in source else 5 if "importorskip" in source else 0
    assert_keeps(project.write(KEPT + source), code=code)


def test_what_a_conftest_hides_is_kept(project):
    project.write(KEPT + OLD).write(OLD, "test_other.py").record()
    hide = (
        "collect_ignore = ['test_other.py']\ndef pytest_collection_modifyitems(items): items.pop()"
    )
    assert_keeps(project.file("conftest.py", hide))


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="the subtests fixture")
def test_a_skipped_subtest_keeps_its_entry(project):
    project.write("""
        def test_a(subtests):
            with subtests.test():
                knob("ALL") or pytest.skip()
                assert_golden(1, "part")
    """).record(ALL=1)
    assert_keeps(project)


@pytest.mark.parametrize("extra", ["'cuda'", "'flash-attn'", "f'cuda:{0}'", "np.longdouble"])
def test_a_parameter_that_this_machine_lacks_is_kept(project, extra):
    project.write(f"""
        @pytest.mark.parametrize("backend", ["cpu"] + [{extra}] * int(knob("ALL")))
        @pytest.mark.parametrize("n", [1])
        def test_a(backend, n):
            assert_golden(1)
    """).record(ALL=1)
    assert_keeps(project)


def test_what_a_base_class_or_a_conftest_may_bring_back_is_kept(project):
    fixture = "@pytest.fixture(params=['numpy', 'jax'][: int(knob('ALL', 1))])\ndef backend(): pass"
    project.write(fixture, "conftest.py").write("""
        class SharedTestCase:
            if knob("ALL"):
                def test_optional(self): assert_golden(1)

        class TestA(SharedTestCase):
            def test_a(self, backend): assert_golden(1)
    """).record(ALL=2)
    assert_keeps(project)


def test_a_refused_recording_prunes_nothing_of_its_test(project):
    project.write("def test_a(): assert_golden(1, 'old')").record()
    project.ini("golden_strict = false").write("def test_a(): assert_golden(width(), 'new')")
    assert_keeps(project, "--regen-goldens", "--widths", "1,2", code=1).expect("threading bug")


def test_a_folder_outside_the_root_may_hold_another_projects_goldens(project):
    for name in "ab":
        project.ini("golden_dir = ../goldens", name)
        project.write(KEPT, f"{name}/test_{name}.py").record(name)
    assert_keeps(project, "a")


def test_an_entry_of_another_device_is_kept(project):
    project.write(ENTRIES.format("b")).record(ALL=1)
    project.edit(lambda data: data["entries"]["b"]["records"][0].update(device="mps"))
    assert_keeps(project)


def test_an_entry_of_another_width_is_kept(project):
    project.write("def test_a(): assert_golden(1); width() > 1 and assert_golden(2)")
    project.record("--widths", "1,3")
    assert_keeps(project, "--widths", "1")


def test_files_that_are_not_ours_are_kept(stale):
    folder = stale.goldens / "test_it"
    foreign = {
        "README.md": b"notes",
        "test_notes.json": b'{"test": "test_it.py::test_notes"}',
        "backup.json": (folder / "test_old.json").read_bytes().replace(b'"digest": "', b'"x": "'),
        f"test_old.{'0' * 32}.npy": b"mine",
    }
    for name, content in foreign.items():
        (folder / name).write_bytes(content)
    stale.run("--prune-goldens").expect("deleted test_it.py::test_old")
    assert {name: (folder / name).read_bytes() for name in foreign} == foreign
