"""Reporting unused goldens, and deleting them under `--prune-goldens`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_numgold.errors import GoldenError
from pytest_numgold.golden.context import Context
from pytest_numgold.golden.running import Collected
from pytest_numgold.golden.unused import Facts, Finding, Unused, find_unused
from pytest_numgold.plugin.outcome import Outcome
from pytest_numgold.store.homes import path_from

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
    context: Context,
    census: Collected,
    tests: dict[str, list[Outcome]],
    pruner: Writer | None,
    trouble: str | None,
) -> list[str]:
    """Returns the lines for the summary."""
    config = session.config
    checks = [check for runs in tests.values() for run in runs for check in run.checks]
    if any(check.move for check in checks):
        trouble = trouble or "found goldens that may only have to be moved"
    if obstacle := _narrowing(config) or trouble:
        return [f"nothing pruned: this run {obstacle}"] if config.option.prune_goldens else []
    devices = {"cpu", *(str(check.environment["device"]) for check in checks)}
    facts = Facts(_scopes(config, context.root), census.files, census.keys, devices)
    unused = find_unused(context, facts)
    certain = [each for each in unused if each.is_certain]
    lines = []
    if pruner:
        try:
            for line in _prune(certain, pruner):
                lines.append(line)
        except (GoldenError, OSError) as error:
            session.testsfailed += 1
            lines.append(f"pruning stopped: {error}")
        lines = lines or ["nothing pruned: no golden is proven unused"]
    elif certain:
        lines.append(f"{len(certain)} unused, which --prune-goldens deletes:")
        lines += _first([f"  {_label(each)}" for each in certain], "")
    # A test that is defined under a condition is too common to be worth a line in every run.
    suspects = [
        each
        for each in unused
        if not each.is_certain and (pruner or each.finding is Finding.NO_SUCH_PARAMETERS)
    ]
    if suspects:
        from pytest_numgold.report.commands import rm_command

        lines.append(
            f"{len(suspects)} kept for parameters or tests that this run doesn't have. "
            "If no other machine or option has them either, delete them:"
        )
        commands = [
            f"  {rm_command(context.address(x.key), () if x.is_whole else x.entries)}"
            for x in suspects
        ]
        lines += commands if pruner else _first(commands, "; --prune-goldens lists them all")
    return lines


def _first(lines: list[str], advice: str) -> list[str]:
    more = [f"  and {len(lines) - _MOST_LISTED} more{advice}"] if lines[_MOST_LISTED:] else []
    return lines[:_MOST_LISTED] + more


def _narrowing(config: pytest.Config) -> str | None:
    used = [flag for name, flag in _NARROWING.items() if getattr(config.option, name, None)]
    if any("::" in argument for argument in config.args):
        used.append("node ids")
    return f"used {' and '.join(used)}, so it can't tell which goldens are unused" if used else None


def _scopes(config: pytest.Config, root: Path) -> list[str]:
    if config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        return [""]
    paths = (Path(os.path.normpath(config.invocation_params.dir / x)) for x in config.args)
    return ["" if root.is_relative_to(path) else path_from(root, path) for path in paths]


def _label(unused: Unused) -> str:
    return f"{unused.key} ({unused.finding.value})"


def _prune(unused: list[Unused], writer: Writer) -> Iterator[str]:
    with writer.locked():
        for each in unused:
            if manifest := writer.folder.manifest_of(each.key):
                writer.remove(manifest, set(each.entries))
                yield f"deleted {_label(each)}"
        yield from (f"deleted {writer.folder.files.show(path)}" for path in writer.sweep())
