import os
import subprocess
import sys
import textwrap
from importlib.util import find_spec

import numpy as np
import pytest
import threadpoolctl
import torch

from pytest_numgold import thread_width
from pytest_numgold.environment.reading import read_environment
from pytest_numgold.runtime.variables import usable_cores
from support import NEEDS_OPENBLAS, normal

X = normal(10**6, dtype=float)
# Another test may have started XLA, whose pool keeps its width.
pytestmark = pytest.mark.filterwarnings("ignore:.*didn't reach")


def python(source, **variables):
    command = [sys.executable, "-W", "error::UserWarning", "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return done.stdout.strip() + done.stderr


def widths():
    # On Windows, torch also loads a stub of OpenMP, which has no threads.
    infos = (x for x in threadpoolctl.threadpool_info() if "stubs" not in x["filepath"])
    pools = {info["filepath"]: info["num_threads"] for info in infos}
    return pools, torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS")


@pytest.mark.parametrize(
    "compute",
    [
        pytest.param(lambda x: torch.from_numpy(x).sum(), id="torch and OpenMP"),
        pytest.param(
            lambda x: torch.from_numpy(x) @ torch.from_numpy(x[::-1].copy()),
            id="MKL",
            marks=pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="no MKL"),
        ),
        pytest.param(
            lambda x: x @ x[::-1].copy(),
            id="OpenBLAS",
            marks=pytest.mark.skipif(sys.platform == "darwin", reason="NumPy uses Accelerate"),
        ),
    ],
)
def test_widths_above_the_core_count_give_bits_of_their_own(compute):
    def bits(width):
        with thread_width(width):
            return tuple(float(compute(np.roll(X, shift) + shift / 7)) for shift in range(6))

    assert bits(8) == bits(8)
    assert len({bits(1), bits(2), bits(8)}) == 3


def test_everything_is_restored_after_an_error():
    before = widths()
    with pytest.raises(KeyError), thread_width(5):
        with thread_width(3):
            assert torch.get_num_threads() == 3
        assert set(widths()[0].values()) == {5}
        raise KeyError
    assert widths() == before


def test_the_environment_has_the_measured_width():
    with thread_width(3):
        torch.set_num_threads(5)
        assert read_environment()["torch.threads"] == 5


@pytest.mark.parametrize("width", [0, 9999, 2.0, "8", True])
def test_bad_widths(width):
    with pytest.raises((TypeError, ValueError), match="thread width"), thread_width(width):
        pass


def test_libraries_imported_inside_are_limited_then_released():
    output = python("""
        from threadpoolctl import threadpool_info
        from pytest_numgold import thread_width
        def widths():
            return {x["num_threads"] for x in threadpool_info() if "stubs" not in x["filepath"]}
        with thread_width(7):
            import scipy.linalg, torch
            print(widths(), torch.get_num_threads())
        print(widths() | {torch.get_num_threads()})
    """)
    assert output.splitlines() == [
        "{7} 7",
        f"{{{os.environ.get('OMP_NUM_THREADS', usable_cores())}}}",
    ]


@pytest.mark.skipif(not find_spec("numba"), reason="needs numba")
@pytest.mark.slow
def test_launching_numba_leaves_torch_at_the_width():
    source = """
        import torch, numba
        from pytest_numgold import thread_width
        with thread_width(1):
            print(torch.get_num_threads(), numba.get_num_threads())
    """
    assert python(source, NUMBA_NUM_THREADS="3") == "1 1"


@pytest.mark.skipif(not find_spec("numba"), reason="needs numba")
@pytest.mark.slow
def test_the_openmp_that_numba_loads_gets_the_width():
    source = """
        import numba
        from threadpoolctl import threadpool_info
        from pytest_numgold import thread_width
        with thread_width(1):
            print({pool["num_threads"] for pool in threadpool_info()})
    """
    assert python(source, NUMBA_NUM_THREADS="3") == "{1}"


@pytest.mark.skipif(sys.platform != "linux", reason="needs torch's GNU OpenMP")
def test_openmp_settings_that_would_fake_a_width():
    source = """
        import torch
        from pytest_numgold import thread_width
        from pytest_numgold.environment.reading import read_environment
        dynamic = lambda: any(v for k, v in read_environment().items() if k.endswith(".dynamic"))
        with thread_width(2):
            print(dynamic())
        print(dynamic())
        with thread_width(8):
            pass
    """
    output = python(source, OMP_DYNAMIC="TRUE", OMP_THREAD_LIMIT="2")
    assert output.startswith("False\nTrue")
    assert "OMP_THREAD_LIMIT=2 forbids width 8" in output


@NEEDS_OPENBLAS
def test_an_openblas_that_is_already_loaded_stops_spinning():
    output = python("""
        import os
        os.environ.pop("OPENBLAS_THREAD_TIMEOUT", None)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        import numpy, threadpoolctl
        from pytest_numgold import thread_width
        [blas] = threadpoolctl.ThreadpoolController().lib_controllers
        with thread_width(8):
            print(blas.dynlib.openblas_thread_timeout())
    """)
    assert output == "4"


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
@pytest.mark.slow
def test_reading_the_environment_loads_and_starts_nothing():
    output = python("""
        import getpass, pathlib, socket, sys
        from pytest_numgold.environment.reading import read_environment
        read_environment(project=pathlib.Path())
        print({"torch", "scipy", "jax"} & set(sys.modules))
        import jax, torch
        values = list(map(str, read_environment(project=pathlib.Path()).values()))
        print(torch.cuda.is_initialized(), jax._src.xla_bridge._backends)
        print([x for x in values if "/" in x or x in (socket.gethostname(), getpass.getuser())])
    """)
    assert output.splitlines() == ["set()", "False {}", "[]"]
