"""Changes to goldens as a table for a pull request."""

import re
from collections.abc import Sequence

from pytest_numgold.compare.records import Change
from pytest_numgold.report import words
from pytest_numgold.report.summary import change_details


def changes_markdown(changes: Sequence[Change]) -> str:
    rows = ["| Test | Golden | Change | Size | Details |", "|---|---|---|---:|---|"]
    for change in changes:
        details = "<br>".join(map(_text, change_details(change)))
        cells = (_text(change.test), _text(change.name), change.action, words.size(change.nbytes))
        rows.append(f"| {' | '.join(cells)} | {details} |")
    return "\n".join(rows)


def _text(text: str) -> str:
    """As a code span, in which no markup, link or mention comes alive."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    line = " ".join(text.splitlines()).replace("|", r"\|")
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"
