import importlib
import pkgutil
import sys

import hypothesis
import pytest
import torch

import pytest_numgold
from support import Project

collect_ignore = ["formats"]  # projects of their own, which a scenario runs

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def _loaded_for_good():
    """pytester forgets the modules that an in-process run imports, and not all load twice."""
    for module in pkgutil.walk_packages(pytest_numgold.__path__, "pytest_numgold."):
        importlib.import_module(module.name)
    for name in ("ml_dtypes", "numpy.ma", "numpy.random", "hypothesis.extra.numpy", "wrapt"):
        importlib.import_module(name)
    torch.use_deterministic_algorithms(False)  # imports much of torch on its first call


@pytest.fixture
def project(pytester, monkeypatch, _loaded_for_good):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("COLUMNS", "200")
    return Project(pytester, monkeypatch)
