"""This module sorts the lines of a text into tables, and makes an array of each column.

The lines of a table have the same words, and lie in the same block. For lines with words, a block
is all that stands under the same heading, which is a line without numbers. For lines of bare
numbers, it is a run of them, such as one field of a VTK file.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Axes, Leaf, Leaves, object_leaf
from pytest_numgold.values.text import scanning
from pytest_numgold.values.text.printing import FEWEST_DIGITS, format_of
from pytest_numgold.values.text.spelling import SPELLING, spelling_leaf, tokens_of

WORDS, LINES = "['words']", "['lines']"
NUMBER = "{}"

# Each column costs some hundred bytes of a manifest, which may have 32 MiB.
MOST_COLUMNS = 20_000
# More runs than this are the frames of a series. Those with the same heading share a table, since
# a file for each column of each frame would swamp the goldens.
_MOST_RUNS = 100
_WIDEST_TABLE = 256  # a wider one is a matrix, with one magnitude
_LONGEST_KEY = 60  # so that a path fits on a line of a message
_SAMPLE_SIZE = 16  # numbers of each column, from which its format is read
_BLOCK_STEP = re.compile(r"\]\['block \d+'\]$")
_LETTER = re.compile(r"[^\W\d_]")


class Table(NamedTuple):
    """Names the arrays of the lines that have the same words in one block."""

    words: str
    block: int  # it counts from 1 among the tables with these words

    @property
    def width(self) -> int:
        return _width(self.words)

    @property
    def is_matrix(self) -> bool:
        return self.width > _WIDEST_TABLE

    @property
    def key(self) -> str:
        name = self.words
        if len(name) > _LONGEST_KEY:
            name = f"{name[: _LONGEST_KEY - 10]} ~{xxhash.xxh32_hexdigest(ascii(name).encode())}"
        return f"[{name!r}]"

    @property
    def block_step(self) -> str:
        """Return the step that ends its paths, so that a key for a column means every block."""
        return f"['block {self.block}']" if self.block > 1 else ""

    @property
    def columns(self) -> list[str]:
        """Return the paths of its columns, without the step of the block."""
        key = self.key
        return [key] if self.is_matrix else [f"{key}[{index}]" for index in range(self.width)]


def names_a_block(path: str) -> bool:
    return bool(_BLOCK_STEP.search(path))


def tables_of(words: Sequence[str]) -> list[Table]:
    blocks = Counter[str]()
    tables = []
    for line in words:
        blocks[line] += 1
        tables.append(Table(line, blocks[line]))
    return tables


class Tables:
    """Reads a text whose line ends are all alike."""

    def __init__(self, content: str, has_decimal_commas: bool) -> None:
        self._content = content
        self._has_decimal_commas = has_decimal_commas
        # These grow in place, so that a large text isn't held twice.
        self._values = bytearray()
        self._is_integer = bytearray()
        self._tokens = bytearray()
        self._hasher = xxhash.xxh3_128()
        words, kinds = self._read()
        # Like lines that follow each other are in one table, so the first stands for them.
        changes = np.flatnonzero(np.diff(kinds, prepend=-1))
        repeats = np.diff(changes, append=len(kinds))
        kinds = kinds[changes]
        numbers, firsts = _numbered_in_order(_blocks(words, kinds) * len(words) + kinds)
        self._lines = numbers.astype(np.int32).repeat(repeats)
        self._tables = tables_of([words[kind] for kind in kinds[firsts]])
        if sum(len(table.columns) for table in self._tables) > MOST_COLUMNS:
            raise ValueError(
                f"its tables have more than {MOST_COLUMNS:,} columns of numbers in all. "
                "Leave some lines out with ignore="
            )

    def _read(self) -> tuple[list[str], Array]:
        """Return the words of each kind of line, and the kind of each line."""
        by_words: dict[str, int] = {}
        kinds = bytearray()
        for text in scanning.chunks(self._content):
            self._hasher.update(text.encode("utf-8", "surrogatepass"))
            chunk = scanning.scan(self._with_points(text))
            self._values += chunk.values.tobytes()
            self._is_integer += chunk.is_integer.tobytes()
            self._tokens += tokens_of(chunk).tobytes()
            by_skeleton = {
                skeleton: by_words.setdefault(_words_of(skeleton), len(by_words))
                for skeleton in dict.fromkeys(chunk.skeletons)
            }
            kinds += np.fromiter(map(by_skeleton.get, chunk.skeletons), np.int32).tobytes()
        return list(by_words), np.frombuffer(kinds, np.int32)

    def _with_points(self, text: str) -> str:
        return scanning.with_decimal_points(text) if self._has_decimal_commas else text

    def column_paths(self) -> list[tuple[str, str]]:
        """Return the path of each column, after that of its table."""
        return [(table.key, path) for table in self._tables for path in table.columns]

    def lines_with_zeros_for(self, paths: Collection[str]) -> Iterator[str]:
        """Yield the lines, with 0 and single spaces in the place of these columns."""
        zeroed = []
        for table in self._tables:
            indices = [index for index, path in enumerate(table.columns) if path in paths]
            zeroed.append(range(table.width) if indices and table.is_matrix else indices)
        for number, line in zip(self._lines, scanning.lines(self._content), strict=True):
            pieces = scanning.split(self._with_points(line))
            for at in (2 * index + 1 for index in zeroed[number]):
                pieces[at - 1 : at + 2] = (
                    pieces[at - 1].rstrip(" "),
                    " 0 ",
                    pieces[at + 1].lstrip(" "),
                )
            yield "".join(pieces)

    def leaves(self, without: Collection[str]) -> Leaves:
        words = object_leaf([table.words for table in self._tables], "str")
        leaves = {WORDS: words, LINES: Leaf(self._lines, "int32")}
        for leaf in leaves.values():
            leaf.exact = leaf.is_label = True
        values = np.frombuffer(self._values, np.float64)
        is_integer = np.frombuffer(self._is_integer, bool)
        is_exact = np.zeros(len(values), bool)
        blocks: dict[str, list[Leaf]] = {}
        for table, path, places, sample in self._columns():
            if is_integer[places].all():
                leaf = Leaf(values[places].astype(np.int64), "int64", exact=True)
                is_exact[places] = True
            else:
                leaf = Leaf(values[places], "float64")
                leaf.printed = format_of(sample, leaf.array)
            if not table.is_matrix:
                leaf.axes = Axes(table.key + table.block_step, ("row",))
            if path not in without:
                leaves[path + table.block_step] = leaf
                blocks.setdefault(path, []).append(leaf)
        for column in blocks.values():
            _drop_coarse_formats(column)
        leaves[SPELLING] = spelling_leaf(self._tokens, is_exact, self._hasher.digest())
        return leaves

    def _columns(self) -> Iterator[tuple[Table, str, Array, Sequence[str]]]:
        """Yield each column's table and path, its places among all numbers, and some as written."""
        widths = np.array([table.width for table in self._tables], np.int32)[self._lines]
        offsets = widths.cumsum(dtype=np.int32) - widths
        stops = np.bincount(self._lines).cumsum()
        rows_by_table = np.split(self._lines.argsort(kind="stable").astype(np.int32), stops)[:-1]
        with_numbers = [x for x in zip(self._tables, rows_by_table, strict=True) if x[0].width]
        written = self._numbers_in(
            sorted(int(x) for _, rows in with_numbers for x in _spread(rows))
        )
        for table, rows in with_numbers:
            samples = [written[row] for row in _spread(rows)]
            starts = offsets[rows]
            if table.is_matrix:
                sample = [number for row in samples for number in row[:: len(row) // _SAMPLE_SIZE]]
                yield table, table.key, starts[:, None] + np.arange(table.width), sample
                continue
            for index, path in enumerate(table.columns):
                yield table, path, starts + index, [row[index] for row in samples]

    def _numbers_in(self, wanted: list[int]) -> dict[int, list[str]]:
        """Return the numbers of these lines, which are in order, as they are written."""
        numbers = {}
        start = 0
        for text in scanning.chunks(self._content):
            stop = start + text.count("\n")
            if here := wanted[bisect_left(wanted, start) : bisect_left(wanted, stop)]:
                lines = text.split("\n")
                for index in here:
                    numbers[index] = scanning.split(self._with_points(lines[index - start]))[1::2]
            start = stop
        return numbers


def _words_of(skeleton: str) -> str:
    """Join a line's tokens with single spaces. Its own spaces are part of the spelling."""
    escaped = skeleton.replace("{", "{{").replace("}", "}}")
    return " ".join(filter(None, escaped.replace(scanning.PLACEHOLDER, f" {NUMBER} ").split(" ")))


def _width(words: str) -> int:
    return words.split(" ").count(NUMBER)


def _spread(rows: Array) -> Array:
    return rows[:: -(-len(rows) // _SAMPLE_SIZE)]


def _blocks(words: list[str], kinds: Array) -> Array:
    """Return a number for each line, which lines of one kind share if they are in one block.

    Only the words decide, since rounding must not move a line to another block.
    """
    has_numbers = np.array([_width(x) > 0 for x in words], bool)
    has_letters = np.array([bool(_LETTER.search(x)) for x in words], bool)
    # A row such as "1.5,NA" has letters, but doesn't end a run.
    is_labelled = np.array([bool(_LETTER.search(x.partition(NUMBER)[0])) for x in words], bool)
    blocks = np.zeros(len(kinds), np.int64)

    worded = np.flatnonzero((has_numbers & has_letters)[kinds])
    headings = np.flatnonzero((has_letters & ~has_numbers)[kinds])
    blocks[worded] = np.append(-1, kinds[headings])[headings.searchsorted(worded)]

    bare = np.flatnonzero((has_numbers & ~has_letters)[kinds])
    breaks = np.flatnonzero((is_labelled | ~has_numbers)[kinds])
    if breaks.size:
        runs = breaks.searchsorted(bare)
        run_counts = np.bincount(np.unique(runs * len(words) + kinds[bare]) % len(words))
        # A frame's heading is the two lines before it, since VTK's second one is always the same.
        both = kinds[np.maximum(breaks - 1, 0)].astype(np.int64) * len(words) + kinds[breaks]
        frames = np.append(-1, np.unique(both, return_inverse=True)[1])[runs]
        blocks[bare] = np.where(run_counts[kinds[bare]] > _MOST_RUNS, frames, runs)
    return blocks


def _numbered_in_order(labels: Array) -> tuple[Array, Array]:
    """Number equal labels alike, as they first appear. Return also where each first appears."""
    _, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[inverse], np.sort(firsts)


def _drop_coarse_formats(blocks: list[Leaf]) -> None:
    """Let a column's last digit count as rounding only if it is printed with enough digits.

    Small numbers such as 0.000012 show few, so another block with the same decimals counts too.
    """
    formats = [leaf.printed for leaf in blocks if leaf.printed]
    fine_decimals = {x.decimals for x in formats if x.digits >= FEWEST_DIGITS}
    for leaf in blocks:
        if leaf.printed and leaf.printed.decimals not in fine_decimals:
            leaf.printed = None
