"""The spelling of a text is what its words and the values of its numbers leave out.

It is an array with a row of two bytes for each token, which is a word, a number or a line end. The
first byte counts the spaces before the token, and the second says how a number is written. The last
rows hold a digest of all the characters.

Rounding changes the spelling too, so no comparison takes it as it is. `first_misplaced` says which
changes rounding can't explain.
"""

import numpy as np

from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Leaf, Source, gather
from pytest_numgold.values.text.scanning import Chunk

# The step has no quotes, so that no key of a user's mapping gives it.
SPELLING = "[spelling]"

# The bits of a token's second byte. A word has none.
_LENGTH = 0b0011_1111
_MINUS = 0b0100_0000
_VERBATIM = 0b1000_0000  # it must be written the same, as 007 and -00 must
_LINE_END = _VERBATIM

_DIGEST_ROWS = 8
_LONGEST_EXACT = 16  # characters. A longer number may have digits that a float64 drops.


def is_spelling(path: str) -> bool:
    return path.endswith(SPELLING)


def tokens_of(chunk: Chunk) -> Array:
    """Return the rows of a chunk's tokens."""
    codes, starts, ends = chunk.codes, chunk.starts, chunk.ends
    is_space, is_line_end = codes == ord(" "), codes == ord("\n")
    # A piece is a token or a run of spaces.
    begins = np.diff(is_space, prepend=not is_space[0]) | is_line_end
    begins[1:] |= is_line_end[:-1]
    begins[starts] = begins[ends] = True
    pieces = np.flatnonzero(begins)
    is_token = ~is_space[pieces]
    gaps = np.zeros(len(pieces), np.uint8)
    gaps[1:] = np.diff(pieces) * ~is_token[:-1]  # modulo 256

    forms = is_line_end * np.uint8(_LINE_END)
    first_digits = starts + (codes[starts] < ord("0"))
    is_padded = chunk.is_integer & (codes[first_digits] == ord("0")) & (ends - first_digits > 1)
    is_negative = codes[starts] == ord("-")
    lengths = np.minimum(ends - starts, _LENGTH)
    forms[starts] = lengths + _MINUS * is_negative + _VERBATIM * is_padded
    return np.column_stack([gaps[is_token], forms[pieces[is_token]]])


def spelling_leaf(tokens: bytearray, is_exact: Array, digest: bytes) -> Leaf:
    """Join the tokens and the digest. `is_exact` marks the numbers of the columns of integers."""
    rows = np.frombuffer(tokens + digest, np.uint8).reshape(-1, 2)
    if is_exact.any():
        forms = rows[:-_DIGEST_ROWS, 1]
        forms[forms & _LENGTH > 0] |= is_exact * np.uint8(_VERBATIM)
    return Leaf(rows, "uint8", exact=True, is_label=True)


class Spelling:
    """Reads the array of a text's spelling."""

    def __init__(self, source: Source) -> None:
        rows = gather(source)
        self.gaps, self.forms = rows[:-_DIGEST_ROWS].T
        self.line_ends = np.flatnonzero(self.forms == _LINE_END)

    @property
    def has_long_numbers(self) -> bool:
        return bool((self.forms & _LENGTH > _LONGEST_EXACT).any())

    def has_other_signs(self, other: "Spelling") -> bool:
        """Say whether a sign flipped, which the values don't show for zero and NaN."""
        return bool(((self.forms ^ other.forms) & _MINUS).any())

    def tokens_in(self, line: int) -> range:
        start = self.line_ends[line - 1] + 1 if line else 0
        return range(start, self.line_ends[line] + 1)

    def line_of(self, token: int) -> int:
        return int(self.line_ends.searchsorted(token))

    def written(self, token: int, value: float) -> str:
        """Write a number with its sign and its leading zeros, if those count."""
        form = int(self.forms[token])
        if not form & _VERBATIM:
            return repr(value)
        sign = "-" if form & _MINUS else ""
        return f"{sign}{abs(value):.0f}".zfill(form & _LENGTH)

    def first_difference(self, other: "Spelling") -> int | None:
        """Return the first token that is placed or written otherwise."""
        return _first((self.gaps != other.gaps) | (self.forms != other.forms))

    def first_misplaced(
        self, other: "Spelling", moving_lines: Array, in_brackets: Array
    ) -> int | None:
        """Return the first token that differs in a way which rounding doesn't explain.

        Both texts have the same words. The lines that `moving_lines` marks may have changed places
        or values, so only their stock of leading zeros is compared. `in_brackets` marks the lines
        that go on with an array which an earlier line has opened.
        """
        counts = np.diff(self.line_ends, prepend=-1)
        moves = moving_lines.repeat(counts)
        ours, theirs = (np.where(x.forms & _VERBATIM, x.forms, 0) for x in (self, other))
        is_wrong = (ours != theirs) & ~moves
        if not np.array_equal(np.sort(ours[moves]), np.sort(theirs[moves])):
            is_wrong |= ours != theirs
        shifts = np.abs((self.gaps - other.gaps).view(np.int8).astype(np.int16))
        if shifts.any():
            is_wrong |= (shifts > self._slack(other, counts, in_brackets)) & ~moves
        return _first(is_wrong)

    def _slack(self, other: "Spelling", counts: Array, in_brackets: Array) -> Array:
        """Say how far the space before each token may change, to make way for other digits."""
        lengths, other_lengths = ((x.forms & _LENGTH).astype(np.int16) for x in (self, other))
        growth, is_number = np.abs(lengths - other_lengths), lengths > 0
        firsts = self.line_ends - counts + 1
        # A padded field may hold words too, as in "1.5 eV    ".
        slack: Array = np.add.reduceat(growth, firsts, dtype=np.int32).repeat(counts)
        # Indentation is exact, unless the field that follows has a number, as "(1.5," has.
        starts_field = np.roll(is_number & (self.gaps == 0), -1)
        slack[firsts] *= starts_field[firsts]
        # NumPy pads all the elements of an array to the width of the longest.
        arrays = firsts[~in_brackets]
        longest = np.maximum.reduceat(growth, arrays).repeat(np.diff(arrays, append=len(growth)))
        beside = np.maximum(growth + np.roll(growth, 1), longest)
        return np.where(is_number | np.roll(is_number, 1), beside, slack)


def _first(marks: Array) -> int | None:
    return int(marks.argmax()) if marks.any() else None
