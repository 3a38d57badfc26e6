"""Reports unused goldens, and deletes them under `--prune-goldens`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_numgold.check.context import Context
from pytest_numgold.errors import GoldenError
from pytest_numgold.report.commands import rm_command
from pytest_numgold.unused.find import Absence, Facts, Unused, find_unused

if TYPE_CHECKING:
    from pytest_numgold.store.writer import Writer

# Every run prints these lists, so they are cut short unless it prunes.
_MOST_LISTED = 10


def handle_unused(context: Context, facts: Facts, pruner: Writer | None) -> tuple[list[str], bool]:
    """Prune if there is a `pruner`. Return the summary's lines, and whether pruning failed."""
    unused = find_unused(context, facts)
    certain = [each for each in unused if each.is_certain]
    lines = []
    failed = False
    if pruner:
        try:
            for line in _prune(certain, pruner):
                lines.append(line)
        except (GoldenError, OSError) as error:
            lines.append(f"pruning stopped: {error}")
            failed = True
        lines = lines or ["nothing pruned: no golden is proven unused"]
    elif certain:
        lines.append(f"{len(certain)} unused, which --prune-goldens deletes:")
        lines += _first([f"  {_label(each)}" for each in certain], "")
    # A test that is defined under a condition is too common to be worth a line in every run.
    suspects = [
        each
        for each in unused
        if not each.is_certain and (pruner or each.absence is Absence.NO_SUCH_PARAMETERS)
    ]
    if suspects:
        lines.append(
            f"{len(suspects)} kept for parameters or tests that this run doesn't have. "
            "If no other machine or option has them either, delete them:"
        )
        commands = [
            f"  {rm_command(context.address(x.key), () if x.is_whole else x.entries)}"
            for x in suspects
        ]
        lines += commands if pruner else _first(commands, "; --prune-goldens lists them all")
    return lines, failed


def _first(lines: list[str], advice: str) -> list[str]:
    if len(lines) <= _MOST_LISTED:
        return lines
    return [*lines[:_MOST_LISTED], f"  and {len(lines) - _MOST_LISTED} more{advice}"]


def _label(unused: Unused) -> str:
    return f"{unused.key} ({unused.absence.value})"


def _prune(unused: list[Unused], writer: Writer) -> Iterator[str]:
    """Delete goldens, and yield a line for each as it goes."""
    with writer.locked():
        for each in unused:
            if manifest := writer.folder.manifest_of(each.key):
                writer.remove(manifest, set(each.entries))
                yield f"deleted {_label(each)}"
        yield from (f"deleted {writer.folder.files.show(path)}" for path in writer.sweep())
