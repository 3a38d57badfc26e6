import pytest

from pytest_numgold import assert_golden, load_golden
from support import ARRAY_TEST, MACHINE_HOOK


def test_a_missing_golden_fails_and_writes_nothing(project):
    project.write(ARRAY_TEST).run().expect("--regen-goldens", failed=1)
    assert not project.goldens.exists()


def test_one_ulp_fails_where_recorded_and_passes_elsewhere(project):
    project.write(ARRAY_TEST).record("--widths", "1,8")
    project.run("--widths", "1,8").expect("2 checks: 2 bitwise", passed=2)
    project.run("--widths", "1,3,8", "-rp", ULPS=1).expect(
        "PASSED test_it.py::test_array[width=3]",
        "failed the bitwise check",
        "1 ulp",
        "It would pass the tolerance",
        "--regen-goldens --widths 1,8",
        "1 by tolerance: this environment isn't recorded (width 1 -> 3)",
        passed=1,
        failed=2,
    )


def test_a_failure_gives_all_that_is_needed_to_act(project):
    project.file("conftest.py", MACHINE_HOOK).write("""
        def test_many():
            grads = [np.linspace(1, 2, 12).reshape(3, 4) for _ in range(40)]
            for i, grad in enumerate(grads):
                grad[1, 2] += knob("SHIFT") * (i + 1)
            assert_golden({"grads": grads}, "out")
    """)
    project.record("--widths", "1")
    run = project.run("--widths", "2", SHIFT=0.3, MACHINE="b").expect(
        "failed the tolerance check",
        "width 1 -> 2",
        "project.machine a -> b",
        "out['grads'][39]  float64[3, 4]: 1 of 12 differ, 1 beyond tolerance",
        "the first beyond tolerance is out['grads'][0]",
        "worst at [1, 2]: got 13.545454545454545, golden 1.5454545454545454",
        "error 12, allowed 2e-11 (default tol=1e-11), 5.4e+16 ulps",
        "and 35 more",
        "Next:",
    )
    assert len(run.message) <= 25
    assert "pytest_numgold/" not in run


def test_every_kind_of_test_at_every_width(project):
    project.ini("addopts = -p asyncio -p anyio -p hypothesispytest --doctest-modules").write('''
        import threading, unittest
        from hypothesis import given, strategies as st

        def seen():
            with open("widths", "a") as file:
                file.write(f"{width()} ")
            return 1.5

        def documented():
            """
            >>> assert_golden(seen())
            """

        @pytest.fixture
        def checked():
            assert_golden(1, "setup")
            yield
            assert_golden(2, "teardown")

        @pytest.fixture
        def anyio_backend():
            return "asyncio"

        def test_fixtures(assert_golden, checked):
            assert_golden(seen())

        class TestClass:
            @pytest.mark.parametrize("n", [1])
            def test_method(self, n):
                assert not hasattr(self, "used")
                self.used = True
                assert_golden(seen())

            @given(st.none())
            def test_property(self, assert_golden, x):
                seen()

        class Case(unittest.TestCase):
            def test_case(self):
                assert_golden(seen())

        class AsyncCase(unittest.IsolatedAsyncioTestCase):
            async def test_case(self):
                assert_golden(seen())

        @pytest.mark.asyncio
        async def test_asyncio():
            assert_golden(seen())

        @pytest.mark.anyio
        async def test_anyio():
            assert_golden(seen())

        def test_thread():
            thread = threading.Thread(target=assert_golden, args=(seen(), "named"))
            thread.start()
            thread.join()
    ''')
    project.record("--widths", "1,3", fresh=True).expect(passed=18)
    assert (project.root / "widths").read_text() == "1 " * 9 + "3 " * 9
    project.run("--widths", "1,3", fresh=True).expect("20 checks: 20 bitwise", passed=18)


def test_names_and_order(project):
    project.write("""
        def test_array():
            value = np.zeros(2)
            assert_golden(value)
            value += 1
            assert_golden({"w": value}, "../grads")
            assert_golden("text")
    """).record()
    loaded = {name: array.tolist() for name, array in load_golden(project.path()).items()}
    assert loaded == {"#1": [0, 0], "../grads['w']": [1, 1], "#2": "text"}


@pytest.mark.parametrize(
    ("ini", "marker", "arguments", "passes"),
    [
        ("", "", "", False),
        ("golden_tolerances = float32=1, float64 = 1e-3", "", "", True),
        ("golden_floor = 1e9  # residuals", "", "", True),
        ("golden_tolerances = float64=1e-3", "tol=1e-9", "", False),
        ("", "tol=1e-3", "", True),
        ("", "tol=1e-3", "tol=1e-9", False),
        ("", "tol=1e-9", "floor=1e6", True),
        ("", "tol=1e-9", "rtol=1e-3", True),
        ("", "", "rtol=6e-5", False),
        ("", "", "tol=6e-5", True),
        ("", "", "atol=2e-4", True),
    ],
)
def test_tolerances_and_their_precedence(project, ini, marker, arguments, passes):
    project.ini(ini)
    project.write(f"""
        pytestmark = pytest.mark.golden({marker})

        def test_array():
            assert_golden(np.array([1.0, 2.0]) + knob("SHIFT"), {arguments})
    """).record("--widths", "1")
    assert (project.run("--widths", "2", SHIFT=1e-4).code == 0) == passes
    project.run("--widths", "1", SHIFT=1e-4).expect("bitwise check", failed=1)


@pytest.mark.parametrize(
    "source",
    [
        "def test_a(): assert_golden(nudged(1, knob('ULPS')), bitwise=False)",
        "@pytest.mark.golden(bitwise=False)\ndef test_a(): assert_golden(nudged(1, knob('ULPS')))",
    ],
)
def test_bitwise_false(project, source):
    project.write(source).record()
    stored = project.stored()
    project.run(ULPS=1).expect("1 by tolerance: bitwise=False", passed=1)
    project.run(ULPS=10**6).expect(failed=1)
    project.record(ULPS=1)
    assert project.stored() == stored


def test_golden_mode(project):
    project.write(ARRAY_TEST).record("--widths", "1")
    project.run("--widths", "1", "--golden-mode", "tolerance", ULPS=1).expect(passed=1)
    project.run("--widths", "2", "--golden-mode", "bitwise").expect("1 bitwise", passed=1)
    project.run("--widths", "2", "--golden-mode", "bitwise", ULPS=1).expect(failed=1)


def test_a_bitwise_check_sees_dtype_shape_and_keys(project):
    source = "import ml_dtypes\ndef test_a(): assert_golden({})"
    project.write(source.format("{'a': np.zeros(4, 'u2')}")).record()
    for value, words in {
        "{'a': np.zeros(4, ml_dtypes.bfloat16)}": "has dtype bfloat16, expected uint16",
        "{'a': np.zeros((2, 2), 'u2')}": "has shape (2, 2), expected (4,)",
        "{'a': np.zeros(4, 'u2'), 'b': 1}": "#1['b'] is new",
        "{'b': np.zeros(4, 'u2')}": "#1['a'] is gone",
    }.items():
        project.write(source.format(value)).run().expect(words, failed=1)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("assert_golden(1, 'a'); assert_golden(1, 'a')", "'a' is used twice"),
        ("assert_golden({'a': object()})", "value['a'] has the unsupported type object"),
        ("x = []; x.append(x); assert_golden(x)", "contains itself"),
        ("assert_golden(1.0, tol=-1)", "tol must be finite and not negative"),
        ("assert_golden(1.0, atol=np.nan)", "atol must be finite and not negative"),
        ("assert_golden(1.0, 1e-5)", "name must be a string"),
        ("assert_golden(1.0, '#1')", "kept for unnamed calls"),
        ("request.getfixturevalue('wide')", "fixture 'wide', which outlives one test"),
        ("request.getfixturevalue('wide_teardown')", "fixture 'wide_teardown', which outlives"),
        ("given(st.none())(lambda x: assert_golden(x))()", "Use @golden_given"),
        ("t = Thread(target=assert_golden, args=[1]); t.start(); t.join()", "needs a name"),
        ("request.applymarker(pytest.mark.golden(toll=1)); assert_golden(1)", "only the keywords"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(project, body, words):
    project.write(ARRAY_TEST).record()
    stored = project.stored()
    project.write(f"""
        from threading import Thread
        from hypothesis import given, strategies as st

        @pytest.fixture(scope="module")
        def wide():
            assert_golden(1)

        @pytest.fixture(scope="module")
        def wide_teardown():
            yield
            assert_golden(1)

        def test_array(request):
            assert_golden(2.0)
            {body}
    """)
    assert project.run("--regen-goldens", "-W", "ignore").expect(words).code == 1
    assert project.stored() == stored


def test_outside_a_test(monkeypatch):
    monkeypatch.setattr("pytest_numgold.check.current.running", None)
    with pytest.raises(RuntimeError, match="outside a test"):
        assert_golden(1)


def test_recording_all_nan_warns(project):
    project.write("def test_a(): assert_golden({'a': np.full(3, np.nan), 'b': [np.nan, 1.0]})")
    project.record().expect(
        "test_it.py:15: GoldenWarning: #1['a'] is all NaN", passed=1, warnings=1
    )


def test_a_run_with_no_golden_is_silent_and_light(project):
    project.file("test_it.py", "def test_a(): pass")
    project.file(
        "conftest.py",
        "import sys\ndef pytest_unconfigure():\n"
        "    print('loaded', {'numpy', 'torch', 'msgspec', 'threadpoolctl'} & set(sys.modules))",
    )
    run = project.run("-q", fresh=True).expect("loaded set()", passed=1)
    assert "golden" not in run
    assert not project.goldens.exists()


@pytest.mark.parametrize("has_ini", [True, False])
def test_the_key_is_the_same_from_any_folder_and_at_any_width(project, has_ini, monkeypatch):
    if not has_ini:
        project.without_settings()
    project.write(ARRAY_TEST, "tests/test_it.py").record("--widths", "1", fresh=not has_ini)
    monkeypatch.chdir("tests")
    project.run().expect("1 check", passed=1)
    assert "tests/test_it/test_array.json" in project.stored()


def test_golden_packages_join_the_environment(project):
    project.ini("golden_packages = mykernels, absent")
    project.write(ARRAY_TEST).pytester.syspathinsert()
    metadata = "Metadata-Golden: 2.1\nName: mykernels\nVersion: {}\n"
    project.file("mykernels.dist-info/METADATA", metadata.format(1)).record(fresh=True)
    project.file("mykernels.dist-info/METADATA", metadata.format(2))
    project.run(fresh=True, ULPS=1).expect("package.mykernels 1 -> 2", passed=1)


def test_a_library_that_only_another_test_loads_changes_nothing(project):
    project.write("def test_a(): import scipy.linalg\n" + ARRAY_TEST).record(fresh=True)
    project.run("-k", "array", fresh=True).expect("1 bitwise", passed=1)


def test_a_string_that_names_a_file_or_meets_a_tolerance_is_not_recorded_in_silence(project):
    project.file("OUTCAR", "1.5").write("""
        def test_bare(): assert_golden("OUTCAR")
        def test_listed(): assert_golden(["pytest.ini"])
        def test_line(): assert_golden({"log": "loss 1.5", "name": "v1.5"}, rtol={"log": 0.1})
    """)
    run = project.run("--regen-goldens").expect(
        "pass pathlib.Path('OUTCAR')",
        "names the file 'pytest.ini'",
        "the tolerance doesn't apply to #1['log']",
        passed=2,
        failed=1,
    )
    assert "['name']" not in run.text and not any("test_bare" in x for x in project.stored())
