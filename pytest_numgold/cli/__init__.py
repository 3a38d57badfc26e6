"""Implements the `numgold` command. It exits with 1 on damage, and with 2 on bad usage."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_numgold.cli import diff, edit, inspect
from pytest_numgold.errors import GitError, GoldenError, UsageError


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows has an encoding such as cp1252, which can't hold every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    try:
        status = int(options.run(options))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`. Python would flush again as it ends
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # as a shell reports the signal SIGPIPE
    except (UsageError, GitError, GoldenError, OSError) as error:
        print(f"numgold: {error}", file=sys.stderr)
        return 1 if isinstance(error, GoldenError) else 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "numgold", description="Look at, move or delete goldens, without running tests."
    )
    commands = parser.add_subparsers(required=True, metavar="command")
    default = "default: the project's goldens folder"

    verify = commands.add_parser("verify", help="check every file against its digest")
    verify.add_argument("paths", nargs="*", help=f"folders, manifests or test ids; {default}")
    verify.set_defaults(run=inspect.verify)

    show = commands.add_parser("show", help="print arrays, tolerances and environments")
    show.add_argument("paths", nargs="*", help=f"folders, manifests or test ids; {default}")
    show.add_argument(
        "-v", "--verbose", action="store_true", help="every field of each environment"
    )
    show.set_defaults(run=inspect.show)

    compare = commands.add_parser("diff", help="what changed since a revision, or between folders")
    compare.add_argument("old", nargs="?", default="HEAD", help="a git revision or a folder")
    compare.add_argument("new", nargs="?", help=f"a git revision or a folder; {default}")
    compare.add_argument("--golden-dir", type=Path, help="where the revisions keep their goldens")
    compare.add_argument("--markdown", action="store_true", help="print a pull-request comment")
    compare.add_argument("--html", type=Path, metavar="PATH", help="also write the HTML page")
    compare.add_argument("-v", "--verbose", action="store_true", help="list every change")
    compare.set_defaults(run=diff.diff)

    delete = commands.add_parser("rm", help="delete the golden of a test, or some of its entries")
    delete.add_argument("ids", nargs="+", metavar="ID", help="a test's id, or its manifest")
    delete.add_argument(
        "--entry", nargs="+", action="extend", metavar="NAME", help="delete only these assertions"
    )
    delete.set_defaults(run=edit.remove)

    rename = commands.add_parser("mv", help="make goldens follow tests that were renamed or moved")
    rename.add_argument(
        "ids", nargs="+", metavar="OLD NEW", help="ids of cases, functions or classes, or paths"
    )
    rename.add_argument("--golden-dir", type=Path, help="the goldens folder; ids are then its keys")
    rename.set_defaults(run=edit.move)
    return parser
