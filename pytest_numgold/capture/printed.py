"""This module collects the numbers that a test prints."""

import re
import sys
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# The digits in a name, a path, an address or a version are no number.
_NUMBER = re.compile(
    r"(?<![\w./\\-])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan|inf)j?(?![\w/\\]|\.\w)"
)
# Numbers side by side are a row of an array, which may be laid out in any way.
_ROW = re.compile(r"[\s\[(]*#[#\s,\[\]()]*")
_MOST_FORMS = 100  # lines that differ in more than their numbers


class Printed:
    """This holds the printed numbers, by the words of their lines."""

    def __init__(self) -> None:
        self.numbers: dict[str, array[float]] = {}
        self.is_cut = False
        self._unfinished: list[str] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        stream = sys.stdout
        sys.stdout = tee = _Tee(stream, self)
        try:
            yield
        finally:
            if sys.stdout is tee:
                sys.stdout = stream
            self.add("\n")

    def add(self, text: str) -> None:
        self._unfinished.append(text)
        if "\n" not in text:
            return
        *lines, rest = "".join(self._unfinished).split("\n")
        self._unfinished = [rest]
        for line in lines:
            if numbers := [float(x.removesuffix("j")) for x in _NUMBER.findall(line)]:
                words = " ".join(_ROW.sub(" # ", _NUMBER.sub("#", line)).split())
                if words in self.numbers or len(self.numbers) < _MOST_FORMS:
                    self.numbers.setdefault(words, array("d")).extend(numbers)
                else:
                    self.is_cut = True


class _Tee:
    """This stands for a stream, and hands all that is written to it to a `Printed` as well."""

    def __init__(self, stream: Any, printed: Printed) -> None:
        self._stream = stream
        self._printed = printed

    def write(self, text: str) -> Any:
        count = self._stream.write(text)
        self._printed.add(text)
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
