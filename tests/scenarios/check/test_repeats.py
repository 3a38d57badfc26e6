import pytest

RACE = """
import torch

@pytest.mark.widths(8)
def test_array():
    terms = torch.from_numpy(np.random.default_rng(0).standard_normal(10**6, dtype=np.float32))
    places = torch.arange(10**6) % 10
    assert_golden(torch.zeros(10).index_put_((places,), terms, accumulate=True))
"""


def test_a_race_is_not_recorded_until_it_is_steadied(project):
    project.write(RACE).run("--regen-goldens", "--golden-repeat", "200").expect(
        "varies from run to run (width 8", "deterministic", "bitwise=False", failed=1
    )
    assert not project.goldens.exists()
    project.record("--golden-repeat", "3", "--golden-deterministic").expect(passed=1)
    project.run("--golden-repeat", "3", "--golden-deterministic").expect("1 bitwise", passed=1)


def test_each_repeat_is_a_whole_run_at_its_width(project):
    project.write("""
        @pytest.fixture
        def fresh():
            with open("runs", "a") as file:
                file.write(str(width()))

        def test_a(fresh):
            assert_golden(nudged(1, width()))
    """).record("--golden-repeat", "3", "--widths", "1,2").expect(passed=2)
    assert (project.root / "runs").read_text() == "111222"


@pytest.mark.parametrize("odd_run", [1, 2, 3])
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("assert_golden(nudged(1, odd))", "varies from run to run"),
        ("assert not odd", "assert"),
        ("odd and assert_golden(1)", "only some assert it"),
    ],
)
def test_any_one_run_fails_the_test(project, odd_run, body, words):
    project.write(f"""
        runs = []

        def test_a():
            runs.append(1)
            odd = len(runs) == {odd_run}
            {body}
    """).run("--regen-goldens", "--golden-repeat", "3").expect(words, failed=1)


def test_bitwise_false_repeats_within_tolerance(project):
    project.write("""
        runs = []

        def test_array():
            runs.append(1)
            assert_golden(1 + len(runs) * knob("STEP"), bitwise=False)
    """).record("--golden-repeat", "3", STEP=1e-15)
    assert "bits" not in project.entries()["#1"]["records"][0]
    project.run("--regen-goldens", "--golden-repeat", "3", STEP=1).expect("varies", failed=1)


@pytest.mark.parametrize("plugins", [[], ["-p", "randomly"]])
@pytest.mark.slow
def test_the_marker_seeds_function_fixtures_whatever_ran_before(project, plugins):
    project.write("""
        @pytest.fixture(scope="module")
        def shared():
            return np.random.rand()

        @pytest.fixture
        def drawn():
            return np.random.rand()

        @pytest.mark.deterministic(seed=3)
        @pytest.mark.parametrize("n", range(2))
        def test_a(shared, drawn, n):
            assert [drawn, np.random.rand()] == np.random.RandomState(3).rand(2).tolist()

        def test_b():
            import torch
            assert not torch.are_deterministic_algorithms_enabled()
            assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    """).run(*plugins, fresh=bool(plugins)).expect(passed=3)


def test_a_trace_is_stored_small_and_finds_the_layer_in_any_environment(project):
    project.write("""
        import torch
        from pytest_numgold import trace

        @pytest.mark.deterministic
        def test_array():
            model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(12)))
            model[7].bias.data[5] += knob("BUG")
            with trace(model) as points:
                model(torch.randn(512, 256))
            assert_golden(points)
    """).record("--widths", "1")
    assert sum(map(len, project.stored().values())) < 100_000
    project.run("--widths", "1,3").expect("1 bitwise, 1 by tolerance", passed=2)
    run = project.run("--widths", "1,3", BUG=1e-3).expect("After it, 5 more diverge", failed=2)
    assert run.message.count("The first point that diverges is 7:") == 2
