"""This module judges the spelling of texts, and puts their differences in terms of lines."""

import math
import os.path
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

import numpy as np

from pytest_numgold.compare.differences import Difference, TextLine
from pytest_numgold.compare.tolerance import EXACT, allowed_at
from pytest_numgold.values.files import UNDECODED
from pytest_numgold.values.leaf import Source, gather
from pytest_numgold.values.text.spelling import SPELLING, Spelling, is_spelling
from pytest_numgold.values.text.tables import LINES, NUMBER, WORDS, tables_of

_MOST_SHOWN = 5  # a message has room for no more arrays
_CONTEXT = 50  # characters on each side of a difference, so that two long lines fit a terminal
_ZERO_TOLERANCE = re.compile(r"([a-z ]+=0,?)+")
_NO_TEXT = (
    "the file isn't text or a known format, since it holds zero bytes or other control codes, so "
    "no tolerance applies. If it is UTF-16 text, save it as UTF-8"
)


def with_lines(
    differences: list[Difference], actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> list[Difference]:
    """Return the differences with the lines to show, and with each text's spelling judged."""
    texts = {path.removesuffix(LINES) for path in actual if path.endswith(LINES)}
    texts = {path for path in texts if _is_text(actual, path) and _is_text(expected, path)}
    groups: dict[str, list[Difference]] = {}
    for found in differences:
        groups.setdefault(_text_above(found.path, texts), []).append(found)
    result = []
    for path, group in groups.items():
        if path in texts:
            pair = _TextPair(_StoredText(actual, path), _StoredText(expected, path), group)
            result += pair.differences()
        else:
            result += group
    for found in result:
        if found.failed and found.path.endswith(UNDECODED):
            found.diagnosis = _NO_TEXT
    return result


def _text_above(path: str, texts: Collection[str]) -> str:
    """Return the path of the text that an array is part of, or else the array's own."""
    end = len(path) if texts else 0
    while (end := path.rfind("[", 0, end)) >= 0:
        if path[:end] in texts:
            return path[:end]
    return path


def _is_text(sources: Mapping[str, Source], path: str) -> bool:
    parts = (sources.get(path + step) for step in (WORDS, LINES))
    return all(part and part.exact and not part.sketch_of for part in parts)


class _StoredText:
    """Puts the lines of a text together again from its arrays, which it reads when it has to."""

    def __init__(self, sources: Mapping[str, Source], path: str) -> None:
        self.sources = sources
        self.path = path

    @cached_property
    def words(self) -> list[str]:
        return list(gather(self.sources[self.path + WORDS]))

    @cached_property
    def lines(self) -> np.ndarray:
        return gather(self.sources[self.path + LINES])

    @cached_property
    def spelling(self) -> Spelling | None:
        source = self.sources.get(self.path + SPELLING)
        return Spelling(source) if source else None

    @cached_property
    def columns(self) -> list[list[str]]:
        """Return the paths of the arrays of each table."""
        return [
            [self.path + column + table.block_step for column in table.columns]
            for table in tables_of(self.words)
        ]

    def lines_in_brackets(self) -> np.ndarray:
        """Mark the lines that begin inside square brackets, as the later rows of a matrix do."""
        opened = np.array([x.count("[") - x.count("]") for x in self.words])[self.lines]
        return np.asarray(opened.cumsum() - opened > 0)

    def first_other_line(self, other: "_StoredText") -> int | None:
        """Return the first line that has other words, or that only one of the two has."""
        numbers = {words: number for number, words in enumerate(self.words)}
        ours, theirs = (
            np.array([numbers.get(words, -1) for words in text.words], int)[text.lines]
            for text in (self, other)
        )
        length = min(len(ours), len(theirs))
        differing = np.flatnonzero(ours[:length] != theirs[:length])
        if differing.size:
            return int(differing[0])
        return None if len(ours) == len(theirs) else length

    def tokens(self, line: int) -> list[str] | None:
        """Return a line's words and numbers with the spaces before each, or None after the end."""
        if line >= len(self.lines):
            return None
        words = [*filter(None, self.words[self.lines[line]].split(" ")), ""]
        spelling, numbers = self.spelling, self._numbers(line)
        tokens = []
        for index, word in enumerate(words):
            token = spelling.tokens_in(line)[index] if spelling else index
            if word != NUMBER:
                word = word.format()
            elif (number := next(numbers, None)) is not None:
                word = spelling.written(token, number) if spelling else repr(number)
            gap = spelling.gaps[token] if spelling else bool(index and word)
            tokens.append(" " * gap + word)
        return tokens

    def _numbers(self, line: int) -> Iterator[float | None]:
        """Yield the numbers of a line, with None for one that is ignored or sketched."""
        table = self.lines[line]
        row = np.count_nonzero(self.lines[:line] == table)
        for path in self.columns[table]:
            source = self.sources.get(path)
            if source is None or source.sketch_of:
                yield None
            else:
                yield from np.ravel(gather(source)[row]).tolist()


class _TextPair:
    """Compares two texts, given the differences of their arrays."""

    def __init__(self, now: _StoredText, was: _StoredText, differences: list[Difference]) -> None:
        self._now = now
        self._was = was
        self._spelling = next((x for x in differences if is_spelling(x.path)), None)
        self._differences = [found for found in differences if found is not self._spelling]
        self._failures = [found for found in self._differences if found.failed]

    def differences(self) -> list[Difference]:
        if whole := self._other_words():
            return [whole]  # since they shift all the tables
        self._add_lines()
        misspelled = self._other_spelling()
        return [*self._differences, misspelled] if misspelled else self._differences

    def _other_words(self) -> Difference | None:
        line = self._now.first_other_line(self._was) if self._failures else None
        if line is None:
            return None
        shown = self._shown(line)
        return Difference(self._now.path, "str", (), "has other words or lines", line=shown)

    def _add_lines(self) -> None:
        """Give each of the worst differences the line of its worst element."""
        worst = sorted(self._failures, key=lambda found: found.severity, reverse=True)
        for found in worst[:_MOST_SHOWN]:
            index = self._worst_index(found)
            for table, paths in enumerate(self._now.columns):
                if index and found.path in paths:
                    line = np.flatnonzero(self._now.lines == table)[index[0]]
                    column = index[1] if index[1:] else paths.index(found.path)
                    words = self._now.words[table].split(" ")
                    places = [at for at, word in enumerate(words) if word == NUMBER]
                    found.line = self._shown(int(line), places[column])

    def _worst_index(self, found: Difference) -> tuple[int, ...] | None:
        now, was = (text.sources.get(found.path) for text in (self._now, self._was))
        if not (now and was) or now.sketch_of or was.sketch_of or found.up_to:
            return None
        if found.worst:
            return found.worst.index
        if now.shape != was.shape:
            return None
        # A column of integers has become one of floats, or the reverse.
        differs = gather(now) != gather(was)
        return tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))

    def _other_spelling(self) -> Difference | None:
        """Return a difference for the characters that the numbers' changes don't account for."""
        found = self._spelling
        if found is None or not found.failed or any(x.problem for x in self._failures):
            return None
        now, was = self._now.spelling, self._was.spelling
        if now is None or was is None or found.problem:
            return found
        if found.changed and (problem := self._spelling_problem(now, was)):
            return problem
        if self._failures or not found.other_bits:
            return None
        cause = "some characters differ, such as digits beyond those of a float64"
        return Difference(self._now.path, "str", (), None, EXACT, other_bits=True, diagnosis=cause)

    def _spelling_problem(self, now: Spelling, was: Spelling) -> Difference | None:
        aligned = {found.path for found in self._differences if found.up_to}
        moving = np.array([not aligned.isdisjoint(paths) for paths in self._now.columns], bool)
        token = now.first_misplaced(was, moving[self._now.lines], self._now.lines_in_brackets())
        if token is not None:
            return self._at_token("has other spaces, signs or leading zeros", now, token)
        if aligned or any(found.changed for found in self._failures):
            return None
        may_have_moved = (
            any(found.changed for found in self._differences)
            or now.has_other_signs(was)
            or now.has_long_numbers
        )
        floats = [found for found in self._differences if found.dtype == "float64"]
        if may_have_moved and not (floats and all(map(_is_finer_than_float64, floats))):
            return None
        problem = "has the same numbers as float64, but they are written otherwise"
        return self._at_token(problem, now, now.first_difference(was))

    def _at_token(self, problem: str, spelling: Spelling, token: int | None) -> Difference:
        found = Difference(self._now.path, "str", (), problem)
        if token is not None:
            line = spelling.line_of(token)
            found.line = self._shown(line, token - spelling.tokens_in(line).start)
        return found

    def _shown(self, line: int, token: int | None = None) -> TextLine:
        """Return both sides of a line, cut to the part around a token or its first other word."""
        sides = [text.tokens(line) for text in (self._now, self._was)]
        inside = 0
        if token is None:
            token, inside = self._first_other_word(line)
        actual, expected = (None if x is None else _excerpt(x, token, inside) for x in sides)
        return TextLine(line + 1, actual, expected)

    def _first_other_word(self, line: int) -> tuple[int, int]:
        """Return the token at which two lines first have other words, and the place in it."""
        if line >= min(len(self._now.lines), len(self._was.lines)):
            return 0, 0
        words = [text.words[text.lines[line]] for text in (self._now, self._was)]
        common = os.path.commonprefix(words).split(" ")  # noqa: RUF071
        return len(common) - 1, len(common[-1])


def _is_finer_than_float64(found: Difference) -> bool:
    """Say whether a column's tolerance allows less than a float64 can show, as zero does."""
    if found.allowance is None:
        return True
    if found.magnitude:
        return allowed_at(found.allowance, found.magnitude) < math.ulp(found.magnitude) / 2
    # Any scaled tolerance is zero for a column of zeros, so only its source tells.
    return bool(_ZERO_TOLERANCE.fullmatch(found.allowance.source))


def _excerpt(tokens: list[str], token: int, inside: int) -> str:
    line = "".join(tokens)
    if len(line) <= 2 * _CONTEXT:
        return line
    start = max(sum(map(len, tokens[:token])) + inside - _CONTEXT, 0)
    stop = start + 2 * _CONTEXT
    return ("..." if start else "") + line[start:stop] + ("..." if line[stop:] else "")
