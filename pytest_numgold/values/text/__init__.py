"""A text is read as its words, which are exact, and its numbers, which take a tolerance.

Each character is in one of these arrays:

- `['words']` holds the line of each table, with `{}` for its numbers.
- `['lines']` says which table each line is from.
- Each column of each table is an array of its own, so it has its own magnitude.
- `[spelling]` holds the spaces, the way in which each number is written, and a digest of all.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import translate

from pytest_numgold.values.leaf import Leaves
from pytest_numgold.values.text import scanning
from pytest_numgold.values.text.printing import last_digit, printed_as
from pytest_numgold.values.text.spelling import SPELLING, is_spelling
from pytest_numgold.values.text.tables import LINES, WORDS, Tables

__all__ = ["LINES", "SPELLING", "WORDS", "Text", "is_spelling", "last_digit", "printed_as"]


@dataclass(frozen=True, slots=True)
class Text:
    """Marks a string that is compared by its words and numbers."""

    content: str
    is_csv: bool = False  # so a comma between semicolons is a decimal comma

    def matches(self, glob: str) -> bool:
        """Say whether the glob matches one of its lines."""
        pattern = _pattern([glob])
        return any(pattern.match(line.strip()) for line in scanning.lines(self._plain()))

    def leaves(
        self, globs: Sequence[str] = (), is_ignored: Callable[[str, str], bool] = lambda *_: False
    ) -> Leaves:
        """Return its arrays, without the lines that `globs` match and the columns that are ignored.

        `is_ignored` takes the paths of a table and of one of its columns.
        """
        content = self._plain()
        if globs:
            pattern = _pattern(globs)
            content = _joined(x for x in scanning.lines(content) if not pattern.match(x.strip()))
        has_decimal_commas = self.is_csv and scanning.has_decimal_commas(content)
        tables = Tables(content, has_decimal_commas)
        ignored = {column for table, column in tables.column_paths() if is_ignored(table, column)}
        if ignored:
            # Their digits must not reach the spelling either.
            tables = Tables(_joined(tables.lines_with_zeros_for(ignored)), False)
        return tables.leaves(without=ignored)

    def _plain(self) -> str:
        """Return the content without a byte order mark, and with one kind of line end."""
        content = self.content.removeprefix("\ufeff")
        if "\r" in content:
            content = content.replace("\r\n", "\n").replace("\r", "\n")
        return content


def _pattern(globs: Sequence[str]) -> re.Pattern[str]:
    """Compile globs in which only * and ? are special, since brackets are common in logs."""
    return re.compile("|".join(translate(glob.replace("[", "[[]")) for glob in globs))


def _joined(lines: Iterator[str]) -> str:
    return "".join(line + "\n" for line in lines)
