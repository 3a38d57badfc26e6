"""Format 3 read a text as its words, which are exact, and its numbers, which take a tolerance.

Lines with the same words form a table, so each column has its own magnitude. `['words']` holds
each table's line with `{}` for its numbers, and `['lines']` says which table each line is from.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import translate

import numpy as np
import xxhash

from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Axes, Leaf, Leaves, object_leaf
from pytest_numgold.values.text import printed_as

WORDS, LINES = "['words']", "['lines']"
MOST_COLUMNS = 20_000

# Versions such as 1.2.3, and integers too long for a float, are words. A hash such as 3e99ab has no
# exponent. Fortran writes 1.0D-03 and 1.0-100, its columns may touch, and dots may lead to them.
_NUMBER = re.compile(
    r"""(?=[-+.\dNnIi]) ([-+]? (?:
        (?: (?<![\d.]) | (?<=[EeDd][-+]\d\d) | (?<=\.\.) )
            (?: \d+\.\d* | (?<![\w.])\.\d+ ) (?!\d*\.\d)
            (?: [EeDd][-+]? (?: \d\d(?=\d+\.\d) | \d{1,4}(?!\d) ) | (?<=\d)[-+]\d{3}(?![\d.]) )?
        | (?: (?<![\w.]) | (?<=\.\.) ) \d{1,15} (?!\d|\.\d)
            (?: [Ee] (?: [-+]\d{1,3}(?!\d) | [12]?\d\d?(?!\w) ) )?
        | \b (?i:nan|inf(?:inity)?) \b
    ))""",
    re.VERBOSE | re.ASCII,
)
# Fixed columns that touch with no sign between them, as in 1234.5671234.567.
_TOUCHING = re.compile(r"(?<![\d.])\d+(?:\.\d{4,})+\.(\d{3,})(?![\d.])")
_MAY_TOUCH = re.compile(r"\.\d{4,}\.\d{3}")
_FORTRAN_EXPONENT = re.compile(r"[Dd]|(?<=\d)(?=[-+])")
_WITHOUT_NUMBERS = str.maketrans("", "", "0123456789.+-eE ")
_CHUNK = 1 << 15  # characters
_SAMPLED_ROWS = 8  # of each chunk, for the way in which a column is printed
_WIDEST_TABLE = 256  # a wider one is a matrix, with one magnitude
_LONGEST_KEY = 60


@dataclass(frozen=True, slots=True)
class Text:
    """This marks a string that is to be read line by line."""

    content: str

    @property
    def has_floats(self) -> bool:
        return any(not _is_integer(x[0]) for x in _NUMBER.finditer(self.content))

    def matches(self, glob: str) -> bool:
        return any(map(_ignoring([glob]).match, map(str.strip, self.content.splitlines())))

    def leaves(self, ignore: Sequence[str] = ()) -> Leaves:
        """Return its arrays, without the lines that the globs of `ignore` match."""
        content = self.content.removeprefix("\ufeff")
        if "\r" in content:
            content = content.replace("\r\n", "\n").replace("\r", "\n")
        reader = _Reader()
        ignored = _ignoring(ignore)
        for chunk in _chunks(content):
            lines = chunk.split("\n")
            if ignore:
                lines = [line for line in lines if not ignored.match(line.strip())]
            reader.read(lines)
        return reader.leaves()


def _ignoring(globs: Sequence[str]) -> re.Pattern[str]:
    """Compile globs of lines. Brackets are common in logs, so only * and ? are special."""
    return re.compile("|".join(translate(glob.replace("[", "[[]")) for glob in globs))


def _chunks(content: str) -> Iterator[str]:
    start, stop = 0, len(content)
    while stop and content[stop - 1].isspace():
        stop -= 1
    while start < stop:
        end = content.find("\n", start + _CHUNK, stop)
        yield content[start : (end := stop if end < 0 else end)]
        start = end + 1


class _Table:
    """A table collects the numbers of all lines that have the same words."""

    def __init__(self, number: int, width: int) -> None:
        self.number = number
        self.width = width
        self.blocks: list[Array] = []
        self.samples: list[list[str]] = []  # some rows as they were printed
        self.pending: list[list[str]] = []

    def add(self, block: Array, rows: list[list[str]]) -> None:
        self.blocks.append(block)
        self.samples += rows

    def flush(self) -> None:
        rows, self.pending = self.pending, []
        try:
            block = np.array(rows, float)
        except ValueError:
            block = np.array([list(map(_standard, row)) for row in rows], float)
        self.add(block, rows[:: -(-len(rows) // _SAMPLED_ROWS)])


class _Reader:
    """A reader sorts the lines of one text into tables."""

    def __init__(self) -> None:
        self._tables: dict[str, _Table] = {}  # by their words
        self._by_spelling: dict[tuple[str, ...], _Table] = {}
        self._lines: list[Array] = [np.zeros(0, np.int32)]
        self._columns = 0

    def read(self, lines: list[str]) -> None:
        if not lines or self._read_as_plain_table(lines):
            return
        tables = []
        for line in lines:
            table, numbers = self._split(line)
            table.pending.append(numbers)
            tables.append(table)
        for table in set(tables):
            table.flush()
        self._lines.append(np.array([table.number for table in tables], np.int32))
        self._by_spelling.clear()

    def _read_as_plain_table(self, lines: list[str]) -> bool:
        """Read lines of nothing but numbers several times faster, with the same result."""
        separators = lines[0].translate(_WITHOUT_NUMBERS)
        if len(set(separators)) > 1 or separators.strip(",;\t") or not lines[0].strip():
            return False
        if "\n".join(lines).translate(_WITHOUT_NUMBERS) != "\n".join([separators] * len(lines)):
            return False
        with suppress(ValueError):
            block = np.loadtxt(lines, delimiter=separators[:1] or None, ndmin=2)
            if len(block) == len(lines) and not (np.abs(block) >= 1e15).any():
                rows = [self._split(line) for line in lines[:: -(-len(lines) // 2)]]
                rows[0][0].add(block, [numbers for _, numbers in rows])
                self._lines.append(np.full(len(lines), rows[0][0].number, np.int32))
                return True
        return False

    def _split(self, line: str) -> tuple[_Table, list[str]]:
        parts = _NUMBER.split(_TOUCHING.sub(_parted, line) if _MAY_TOUCH.search(line) else line)
        if (table := self._by_spelling.get(spelling := tuple(parts[::2]))) is None:
            table = self._by_spelling[spelling] = self._table_for(spelling)
        return table, parts[1::2]

    def _table_for(self, pieces: tuple[str, ...]) -> _Table:
        """Return the table of these words. Spaces make way for a sign, so only tabs count."""
        escaped = (piece.replace("{", "{{").replace("}", "}}") for piece in pieces)
        words = " ".join(filter(None, " {} ".join(escaped).split(" ")))
        if words not in self._tables:
            self._tables[words] = table = _Table(len(self._tables), len(pieces) - 1)
            self._columns += table.width if table.width <= _WIDEST_TABLE else 1
        if self._columns > MOST_COLUMNS:
            raise ValueError(
                f"its kinds of line have more than {MOST_COLUMNS:,} columns of numbers in all. "
                "Leave some lines out with ignore="
            )
        return self._tables[words]

    def leaves(self) -> Leaves:
        words = object_leaf(list(self._tables), "str")
        leaves = {WORDS: words, LINES: Leaf(np.concatenate(self._lines), "int32")}
        for leaf in leaves.values():
            leaf.exact = leaf.is_label = True
        for text, table in self._tables.items():
            numbers = np.concatenate(table.blocks)
            key = _key_of(text)
            table.blocks.clear()
            if table.width > _WIDEST_TABLE:
                leaves[key] = _column(numbers, [x for row in table.samples for x in row])
                continue
            for index, printed in enumerate(zip(*table.samples, strict=True)):
                leaves[f"{key}[{index}]"] = column = _column(numbers[:, index].copy(), printed)
                column.axes = Axes(key, ("row",))
        return leaves


def _parted(found: re.Match[str]) -> str:
    """Part numbers that touch, which all have as many decimals as the last."""
    return re.sub(rf"(\.\d{{{len(found[1])}}})(?=\d)", r"\1 ", found[0])


def _standard(number: str) -> str:
    return _FORTRAN_EXPONENT.sub("e", number)


def _is_integer(number: str) -> bool:
    return number.lstrip("+-").isdecimal()


def _key_of(words: str) -> str:
    if len(words) > _LONGEST_KEY:
        words = f"{words[: _LONGEST_KEY - 10]} ~{xxhash.xxh32_hexdigest(ascii(words).encode())}"
    return f"[{words!r}]"


@np.errstate(invalid="ignore")
def _column(numbers: Array, sample: Sequence[str]) -> Leaf:
    if all(map(_is_integer, sample)) and (numbers == (whole := numbers.astype(np.int64))).all():
        return Leaf(whole, "int64", exact=True)
    return Leaf(numbers, "float64", printed=printed_as(sample, numbers))
