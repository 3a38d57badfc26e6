import importlib
import os
import pkgutil
import runpy
import sys
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import hypothesis
import pytest

import pytest_numgold
from pytest_numgold.runtime import pools
from support import Project

collect_ignore = ["formats"]  # projects of their own, which a scenario runs

# pytester gives each test a home of its own, where a model would be downloaded again.
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
# Idle threads that spin would take the cores from the other worker.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(STARTUP / "sitecustomize.py"))

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _quick_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def _loaded_for_good():
    """pytester forgets the modules that an in-process run imports, and not all load twice."""
    for module in pkgutil.walk_packages(pytest_numgold.__path__, "pytest_numgold."):
        importlib.import_module(module.name)
    for name in ("ml_dtypes", "numpy.ma", "numpy.random", "hypothesis.extra.numpy", "wrapt"):
        importlib.import_module(name)
    if find_spec("importlib_metadata"):
        # It replaces the finder of installed packages, and pytester would remove the new one.
        importlib.import_module("importlib_metadata")
    if find_spec("torch"):  # the newest Python may have none yet
        # It imports much of torch on its first call.
        importlib.import_module("torch").use_deterministic_algorithms(False)


@pytest.fixture
def gpu_project(pytester, monkeypatch, _loaded_for_good):
    """A scratch project whose runs may use a GPU, where there is one."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("COLUMNS", "200")
    return Project(pytester, monkeypatch)


@pytest.fixture
def project(gpu_project, monkeypatch):
    """One on a machine with no GPU, also when an earlier test has started one in this process."""
    fields = "pytest_numgold.environment.reading.accelerator_fields"
    monkeypatch.setattr(fields, lambda devices: {"device": "cpu"})
    # Nor do the pools that earlier tests have fixed in this process belong to it.
    monkeypatch.setattr("pytest_numgold.runtime.fixed._POOLS", ())
    monkeypatch.delitem(sys.modules, "numba", raising=False)
    # The scan for pools is kept by the number of modules, which is the same in many of these tests.
    monkeypatch.setattr(pools, "_scan", lru_cache(maxsize=1)(pools._scan.__wrapped__))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    return gpu_project


@pytest.fixture
def logs(tmp_path_factory, monkeypatch):
    """Give a folder, named by LOGS, where reruns do leave a trace, since it counts as a cache."""
    (folder := tmp_path_factory.mktemp("logs") / "__pycache__").mkdir()
    monkeypatch.setenv("LOGS", str(folder))
    return folder


@pytest.fixture(scope="session")
def distilgpt2():
    """For tests whose own processes load it by name."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "*.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"can't download distilgpt2: {error}")
