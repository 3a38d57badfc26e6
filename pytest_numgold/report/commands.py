"""Command lines that a message offers, ready to paste. Imports no NumPy."""

import shlex
import subprocess
import sys
from collections.abc import Sequence


def rm_command(address: str, entries: Sequence[str] = ()) -> str:
    arguments = ["numgold", "rm", f"./{address}" if address.startswith("-") else address]
    if plain := [name for name in entries if not name.startswith("-")]:
        arguments += ["--entry", *plain]
    arguments += [f"--entry={name}" for name in entries if name.startswith("-")]
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)(arguments)
