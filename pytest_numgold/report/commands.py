"""Writes the command lines that a message offers, ready to paste."""

import shlex
import subprocess
import sys
from collections.abc import Sequence

from pytest_numgold.results import Check, Rename


def rm_command(address: str, entries: Sequence[str] = ()) -> str:
    arguments = ["rm", _positional(address)]
    if plain := [name for name in entries if not name.startswith("-")]:
        arguments += ["--entry", *plain]
    return _command(arguments + [f"--entry={name}" for name in entries if name.startswith("-")])


def mv_command(moves: Sequence[Rename]) -> str:
    folder = [f"--golden-dir={moves[0].folder}"] if moves[0].folder else []
    return _command(
        ["mv", *folder, *(_positional(x) for move in moves for x in (move.old, move.new))]
    )


def mv_commands(checks: Sequence[Check]) -> list[str]:
    """Return a line for each golden that was left behind, and one for each run of shifted ids."""
    found = [(x.move, x.method) for x in checks if x.move]
    lines = [mv_command([move]) for move, _ in found if not move.is_shift]
    occupied = {move.new for move, method in found if method != "missing"}
    shifts: dict[str, dict[str, Rename]] = {}
    for move in (move for move, _ in found if move.is_shift):
        shifts.setdefault(move.new.partition("[")[0], {}).setdefault(move.old, move)
    for by_old in shifts.values():
        moves = list({move.new: move for move in by_old.values()}.values())
        olds, news = [x.old for x in moves], [x.new for x in moves]
        # A golden that is pushed out takes an id that was vacated, so that none is lost.
        displaced = (x for x in news if x in occupied and x not in olds)
        vacated = (x for x in olds if x not in news)
        moves += [Rename(*pair, moves[0].folder) for pair in zip(displaced, vacated, strict=False)]
        lines.append(mv_command(moves))
    return list(dict.fromkeys(lines))


def _positional(text: str) -> str:
    """Keep an argument that starts with a dash from being read as an option."""
    return f"./{text}" if text.startswith("-") else text


def _command(arguments: list[str]) -> str:
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(["numgold", *arguments])
