"""This carries coverage.py's measurement into a child, however it was started in the parent."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

_OPTIONS = ("source", "source_pkgs", "include", "omit", "branch", "concurrency")


def _running() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if coverage and hasattr(coverage, "Coverage") else None


def settings(data_file: Path) -> dict[str, Any] | None:
    if not (running := _running()):
        return None
    options = {name: running.get_option(f"run:{name}") or None for name in _OPTIONS}
    return options | {"config_file": running.config.config_file or False, "data_file": data_file}


@contextmanager
def measured(options: dict[str, Any] | None) -> Iterator[None]:
    if options is None:
        yield
        return
    coverage = import_module("coverage").Coverage(data_suffix=False, **options)
    coverage.set_option("run:disable_warnings", ["no-data-collected", "module-not-measured"])
    with coverage.collect():
        yield
    coverage.save()


def merge(options: dict[str, Any] | None) -> None:
    if options is not None and (running := _running()):
        data = import_module("coverage").CoverageData(options["data_file"])
        data.read()
        running.get_data().update(data)
        data.erase()
