"""The hook that a project may implement."""

from collections.abc import Mapping

import pytest


@pytest.hookspec
def pytest_numgold_environment(config: pytest.Config) -> Mapping[str, object] | None:
    """Return the project's own fields of the environment, such as its compiler and flags.

    Values are strings, numbers, bools, None or lists of them. It is called once in each process,
    when the environment is first read.
    """
