"""Reporting unused goldens, and deleting them under `--prune-goldens`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_numgold.errors import GoldenError
from pytest_numgold.golden.unused import Facts, Unused, Usage, find_unused
from pytest_numgold.plugin.census import Census
from pytest_numgold.plugin.keys import path_from
from pytest_numgold.plugin.options import Settings
from pytest_numgold.plugin.outcome import Outcome, passed_everywhere
from pytest_numgold.store.names import manifest_path

if TYPE_CHECKING:
    from pytest_numgold.store.writer import Writer

_NARROWING = {
    "keyword": "-k",
    "markexpr": "-m",
    "maxfail": "-x or --maxfail",
    "lf": "--lf",
    "stepwise": "--stepwise",
    "ignore": "--ignore",
    "ignore_glob": "--ignore-glob",
    "deselect": "--deselect",
    "setuponly": "--setup-only",
    "collectonly": "--collect-only",
    "pyargs": "--pyargs",
}
_MOST_LISTED = 10


def handle_unused(
    session: pytest.Session,
    settings: Settings,
    census: Census,
    tests: dict[str, list[Outcome]],
    pruner: Writer | None,
    trouble: str | None,
) -> list[str]:
    """Returns the lines for the summary."""
    if obstacle := _narrowing(session.config) or trouble:
        return [f"nothing pruned: this run {obstacle}"] if settings.prune else []
    passed = {
        key: _usage(runs)
        for key, runs in tests.items()
        if passed_everywhere(runs) and all(run.in_full for run in runs)
    }
    facts = Facts(_scopes(session.config, settings.root), census.files, census.keys, passed)
    unused = find_unused(settings.root, settings.golden_dir, facts)
    if pruner:
        lines = []
        try:
            for line in _prune(unused, pruner):
                lines.append(line)
        except (GoldenError, OSError) as error:
            session.testsfailed += 1
            lines.append(f"pruning stopped: {error}")
        return lines or ["nothing pruned: no golden is proven unused"]
    if not unused:
        return []
    more = [f"  and {len(unused) - _MOST_LISTED} more"] if len(unused) > _MOST_LISTED else []
    listed = (f"  {_label(each)}" for each in unused[:_MOST_LISTED])
    return [f"{len(unused)} unused, which --prune-goldens deletes:", *listed, *more]


def _narrowing(config: pytest.Config) -> str | None:
    used = [flag for name, flag in _NARROWING.items() if getattr(config.option, name, None)]
    if any("::" in argument for argument in config.args):
        used.append("node ids")
    return f"used {' and '.join(used)}, so it proves no golden unused" if used else None


def _scopes(config: pytest.Config, root: Path) -> list[str]:
    if config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        return [""]
    paths = (Path(os.path.normpath(config.invocation_params.dir / x)) for x in config.args)
    return ["" if root.is_relative_to(path) else path_from(root, path) for path in paths]


def _usage(runs: list[Outcome]) -> Usage:
    devices = {str(check.environment["device"]) for run in runs for check in run.checks}
    return Usage(
        {name for run in runs for name in run.names},
        devices or {"cpu"},
        {run.width for run in runs},
        any(run.used_all for run in runs),
    )


def _label(unused: Unused) -> str:
    return f"{unused.key}{f'  {unused.name}' if unused.name else ''} ({unused.reason})"


def _prune(unused: list[Unused], writer: Writer) -> Iterator[str]:
    with writer.locked():
        for each in unused:
            manifest = writer.folder.manifest_of(each.key) if each.name else None
            if manifest and each.name and manifest.entries.keys() - {each.name}:
                manifest.entries.pop(each.name, None)
                writer.commit(manifest, {})
            else:
                writer.delete(manifest_path(each.key))
            yield f"deleted {_label(each)}"
        yield from (f"deleted {writer.folder.files.show(path)}" for path in writer.sweep())
