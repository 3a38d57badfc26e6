"""This module finds the numbers in a text, a chunk of lines at a time."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from pytest_numgold.values.dtypes import Array

# It stands for a number in a line. No text holds it, once its line ends are all alike.
PLACEHOLDER = "\r"

# What a float64 can't hold is no number, and so is exact: an integer of 16 digits, or an exponent
# out of range. Versions such as 1.2.3 are words too, and a hash such as 3e99ab has no exponent.
# Fortran writes 1.0D-03 and 1.0-100, its columns may touch, and dots may lead to them.
_NUMBER = re.compile(
    r"""(?=[-+.\dNnIi]) ([-+]? (?:
        (?: (?<![\d.]) | (?<=[EeDd][-+]\d\d) | (?<=\.\.) )
            (?: \d{1,300}\.\d{0,300} | (?<![\w.])\.\d{1,300} ) (?!\d|\.\d)
            (?: [EeDd][-+]? (?: \d\d(?=\d+\.\d) | 0?[0-2]?\d?\d(?!\d) | (?<=-)0?3[01]\d(?!\d) )
              | (?<=\d) (?: [-+][0-2] | -3(?=[01]) ) \d\d (?![\d.]) )?
        | (?: (?<![\w.]) | (?<=\.\.) ) \d{1,15} (?!\d|\.\d)
            (?: [Ee] (?: (?: [-+][0-2]?\d?\d | -3[01]\d ) (?!\d) | [12]?\d\d?(?!\w) ) )?
        | \b (?i:nan|inf(?:inity)?) \b
    ))""",
    re.VERBOSE | re.ASCII,
)
_FORTRAN_EXPONENT = re.compile(r"[Dd]|(?<=\d)(?=[-+])")
# Fixed columns may touch with no sign between them, as in 1234.5671234.567.
_TOUCHING = re.compile(r"(?<![\d.])\d+(?:\.\d{4,})+\.(\d{3,})(?![\d.])", re.ASCII)
_MAY_TOUCH = re.compile(r"\.\d{4,}\.\d{3}")
# A whole field between semicolons, such as -1.234,5E-03, with marks between its thousands.
_THOUSANDS = r"[. \xa0\u202f]"
_INNER_MARK = re.compile(rf"(?<=\d){_THOUSANDS}(?=\d)")
_COMMA_NUMBER = rf'[ "]*[-+]?(?:\d+|[1-9]\d?\d?(?:{_THOUSANDS}\d\d\d)+)%s(?:[Ee][-+]?\d+)?[ "%%]*'
_DECIMAL_COMMA = re.compile(r"(?m)^{0};|;{0}(?:;|$)".format(_COMMA_NUMBER % r",\d+"), re.ASCII)
_COMMA_FIELD = re.compile(r"(?<![^;\n]){}(?![^;\n])".format(_COMMA_NUMBER % r"(?:,\d+)?"), re.ASCII)

_CHUNK = 1 << 17  # characters. NumPy's passes over a chunk then stay in a level-2 cache.
_NUMERALS, _SEPARATORS = b"0123456789.+-eE", b" \t,;\n"
_SEPARATORS_AS_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
_JSON_FLOATS = msgspec.json.Decoder(list[float])


class Chunk(NamedTuple):
    """Holds some whole lines, and the numbers in them."""

    codes: Array  # one byte for each character, with "?" for those beyond ASCII
    starts: Array  # of each number
    ends: Array
    values: Array
    is_integer: Array  # whether it is written as one
    skeletons: list[str]  # each line, with a placeholder for each number


def chunks(content: str) -> Iterator[str]:
    """Yield runs of whole lines. The last line gets its line end if it lacks one."""
    start = 0
    while start < len(content):
        end = content.find("\n", start + _CHUNK) + 1 or len(content)
        chunk = content[start:end]
        yield chunk if chunk.endswith("\n") else chunk + "\n"
        start = end


def lines(content: str) -> Iterator[str]:
    for chunk in chunks(content):
        yield from chunk[:-1].split("\n")


def has_decimal_commas(content: str) -> bool:
    return ";" in content and bool(_DECIMAL_COMMA.search(content))


def with_decimal_points(text: str) -> str:
    return _COMMA_FIELD.sub(lambda field: _INNER_MARK.sub("", field[0]).replace(",", "."), text)


def split(text: str) -> list[str]:
    """Return the pieces of a text, of which every second one is a number."""
    if _MAY_TOUCH.search(text):
        text = _TOUCHING.sub(_parted, text)
    return _NUMBER.split(text)


def _parted(columns: re.Match[str]) -> str:
    """Put spaces between columns that touch. All have as many decimals as the last."""
    return re.sub(rf"(\.\d{{{len(columns[1])}}})(?=\d)", r"\1 ", columns[0])


def in_python_syntax(number: str) -> str:
    return _FORTRAN_EXPONENT.sub("e", number)


def scan(text: str) -> Chunk:
    """Find the numbers of some whole lines."""
    return _scan_plain_table(text) or _scan_any(text)


def _scan_any(text: str) -> Chunk:
    pieces = split(text)
    try:
        values = _floats(f"[{','.join(pieces[1::2])}]".encode())
    except ValueError:
        values = np.array([in_python_syntax(number) for number in pieces[1::2]], float)
    codes = np.frombuffer("".join(pieces).encode("ascii", "replace"), np.uint8)
    bounds = np.fromiter(map(len, pieces), np.intp, len(pieces)).cumsum()
    starts, ends = bounds[:-1:2], bounds[1::2]
    values = _signed(values, codes[starts])
    skeletons = PLACEHOLDER.join(pieces[::2])[:-1].split("\n")
    return Chunk(codes, starts, ends, values, _integers(codes, starts, ends, values), skeletons)


def _scan_plain_table(text: str) -> Chunk | None:
    """Give the same result several times faster, if the lines hold only ordinary numbers."""
    characters = text.encode("ascii", "replace")
    spaced = characters.translate(_SEPARATORS_AS_SPACES)
    if spaced.translate(None, _NUMERALS + b" "):
        return None
    codes = np.frombuffer(characters, np.uint8)
    is_numeral = np.frombuffer(spaced, np.uint8) != ord(" ")
    bounds = np.flatnonzero(np.diff(is_numeral, prepend=False))
    starts, ends = bounds[::2], bounds[1::2]
    if not starts.size:
        return None
    listed = bytearray(b"[" + spaced + b"]")
    np.frombuffer(listed, np.uint8)[ends[:-1] + 1] = ord(",")
    try:
        values = _signed(_floats(listed), codes[starts])
    except ValueError:
        return None
    is_integer = _integers(codes, starts, ends, values)
    if not _are_ordinary(codes, starts, ends, is_integer):
        return None
    marked = bytearray(characters)
    np.frombuffer(marked, np.uint8)[starts] = ord(PLACEHOLDER)
    skeletons = marked.translate(None, _NUMERALS).decode()[:-1].split("\n")
    return Chunk(codes, starts, ends, values, is_integer, skeletons)


def _floats(listed: bytes | bytearray) -> Array:
    """Read a list of numbers. msgspec takes a third of the time, but only JSON's syntax."""
    try:
        return np.array(_JSON_FLOATS.decode(listed), float)
    except msgspec.DecodeError:
        return np.array(bytes(listed[1:-1]).split(b","), float)


def _signed(values: Array, first_codes: Array) -> Array:
    """Give each number the sign that it is written with, since JSON reads -0 as 0."""
    return np.asarray(np.copysign(values, np.where(first_codes == ord("-"), -1.0, 1.0)))


def _are_ordinary(codes: Array, starts: Array, ends: Array, is_integer: Array) -> bool:
    """Say that no number is so long, or has such a long exponent, that it may be a word."""
    lengths = ends - starts
    if lengths.max() > 300 or (lengths[is_integer] > 15).any():
        return False
    exponents = np.flatnonzero(codes > ord(";"))  # only e and E come after it
    fourth = codes.take(exponents + 4, mode="clip")
    is_signed = codes[exponents + 1] < ord("0")
    return bool(is_signed.all() and not ((fourth >= ord("0")) & (fourth <= ord("9"))).any())


@np.errstate(invalid="ignore")
def _integers(codes: Array, starts: Array, ends: Array, values: Array) -> Array:
    """Say for each number whether it is written without a point and an exponent."""
    is_integer: Array = values == values.round()
    if is_integer.any():
        marks = (codes == ord(".")) | (codes > ord("9"))
        bounds = np.column_stack([starts[is_integer], ends[is_integer]]).ravel()
        is_integer[is_integer] = ~np.logical_or.reduceat(marks, bounds)[::2]
    return is_integer
