"""Carrying coverage.py's measurement into a child, however it was started in the parent."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from pytest_numgold.plugin.child.messages import Job

_OPTIONS = ("source", "source_pkgs", "include", "omit", "branch", "concurrency")
_DATA = "coverage"


def _running() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if coverage and hasattr(coverage, "Coverage") else None


def settings() -> dict[str, Any] | None:
    if not (running := _running()):
        return None
    options = {name: running.get_option(f"run:{name}") or None for name in _OPTIONS}
    return options | {"config_file": running.config.config_file or False}


@contextmanager
def measured(job: Job) -> Iterator[None]:
    if job.coverage is None:
        yield
        return
    coverage = import_module("coverage").Coverage(job.scratch / _DATA, False, **job.coverage)
    coverage.set_option("run:disable_warnings", ["no-data-collected", "module-not-measured"])
    with coverage.collect():
        yield
    coverage.save()


def merge(job: Job) -> None:
    if job.coverage is not None and (running := _running()):
        data = import_module("coverage").CoverageData(job.scratch / _DATA)
        data.read()
        running.get_data().update(data)
        data.erase()
