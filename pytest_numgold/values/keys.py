"""This module matches the keys by which a user names parts of a value with their paths.

A key and a path are both read as a row of names, so `['layers'][0]['bias']`, a state dict's
`['layers.0.bias']` and the key "layers.0.bias" are all the same three.
"""

import ast
import enum
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from difflib import get_close_matches
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple, TypeVar

import numpy as np

__tracebackhide__ = True


class UsersKey(NamedTuple):
    """This is a key that matches a name which a converter has added only with another name."""

    key: str | int
    added: frozenset[str]  # their paths


Key = str | int | UsersKey
K = TypeVar("K", bound=Key)
Names = tuple[str, ...]

_STEP = re.compile(r"""\[((?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\]'"])*)\]""")
_FLOAT = re.compile(r"-?\d+\.\d+(e[-+]\d+)?")
# Converters put a frame's columns and a quantity's numbers under this name.
DATA = "data"
_MOST_LISTED = 20  # keys in an error, which then takes a few lines


class Specificity(NamedTuple):
    """This says how closely a key names a path. The greater is the more specific."""

    depth: int  # in the path, of the last name that the key spells at least in part
    whole_names: int
    characters: int


class Ignoring:
    """This decides which parts of one value `ignore` leaves out, as a walk reaches them."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self.keys = keys
        self.may_be_added: Collection[Key] = ()  # the keys that may match a converter's names too
        self.added: set[str] = set()  # the paths of the names that converters chose
        self.files: set[str] = set()  # the paths of those with a dot in their name
        self.for_files: set[Key] = set()  # the keys that have left out a file
        self.for_texts: set[Key] = set()  # and those that have left out a line or a column
        self._matched: dict[Key, bool] = {}  # whether in a name of the user's

    def leaves_out(self, path: str, but_for: Collection[Key] = ()) -> bool:
        """Tell whether a key other than those of `but_for` means the part at `path`."""
        is_ignored = False
        for key in (key for key in self.keys if key not in but_for and match(key, path)):
            is_meant = bool(match(self._as_meant_at(key, path), path))
            self._matched[key] = self._matched.get(key, False) or is_meant
            is_ignored |= is_meant
        return is_ignored

    def _as_meant_at(self, key: Key, path: str) -> Key:
        """Return the key for one path, in a time that doesn't grow with the value."""
        above = {path[: step.end()] for step in _STEP.finditer(path)}
        return self._narrowed(key, frozenset(above & self.added), above & self.files)

    def as_meant(self, key: Key, added: frozenset[str]) -> Key:
        """Return the key as it applies to the whole value, once the walk has ended."""
        return self._narrowed(key, added, self.files)

    def _narrowed(self, key: Key, added: frozenset[str], files: set[str]) -> Key:
        if key in self.may_be_added or isinstance(key, UsersKey):
            return key
        # The key "history" means history.csv only if nothing has that very name.
        if set(str(key)).isdisjoint(".*?"):
            added |= files
        return UsersKey(key, added) if added else key

    def unmatched(self) -> list[Key]:
        """Return the keys that match only added names. Ignoring "data" is always a slip."""
        unmatched = (key for key, is_users in self._matched.items() if not is_users)
        return [key for key in unmatched if not match(key, f"[{DATA!r}]")]


def step_text(key: object, path: str) -> str:
    """Return a key of the mapping at `path`, as it stands between the brackets of a step."""
    if isinstance(key, enum.Enum):
        return f"{type(key).__name__}.{key.name}"
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, tuple):
        return f"({', '.join(step_text(part, path) for part in key)},)"
    if key is None or isinstance(key, str | bytes | int | float):
        return repr(key)
    raise TypeError(
        f"value{path} has a key of the unsupported type {type(key).__qualname__}. "
        "Use strings, numbers, enums or tuples of them."
    )


def checked_key(key: object) -> str | int:
    if isinstance(key, enum.Enum):
        return step_text(key, "")
    if isinstance(key, bool) or not isinstance(key, str | int):
        raise TypeError(f"a key must be a string or an index, not {key!r}")
    return key


def checked_keys(keys: object) -> tuple[Key, ...]:
    """Return one key, or several, as a tuple."""
    if isinstance(keys, Iterable) and not isinstance(keys, str | bytes | enum.Enum):
        return tuple(map(checked_key, keys))
    return (checked_key(keys),)


def match(key: Key, path: str) -> Specificity | None:
    """Return how closely `key` names the part at `path` or one above it, or None if it doesn't."""
    names = _names(path)
    added: set[int] = set()  # the places of the names that converters chose
    if isinstance(key, UsersKey):
        for step in (x for x in _STEP.finditer(path) if path[: x.end()] in key.added):
            added.update(range(len(_names(path[: step.start()])), len(_names(path[: step.end()]))))
        key = key.key
    matches = (
        found
        for reading in _readings(str(key))
        for start in range(len(names))
        for found in _matches(reading, names, start, Specificity(0, 0, 0))
        if not added.issuperset(range(start, max(found.depth, start + 1)))
    )
    return max(matches, default=None)


def as_meant(key: Key, paths: Iterable[str], added: frozenset[str]) -> Key:
    """Let a key mean an added name, such as a frame's "index", only if no other part has it."""
    if not added or isinstance(key, UsersKey):
        return key
    narrow = UsersKey(key, added)
    return narrow if any(match(narrow, path) for path in paths) else key


def by_specificity(keys: Iterable[K], path: str) -> list[K]:
    """Return the keys that match, the most specific last. Of equals, the first given wins."""
    matching = {key: found for key in keys if (found := match(key, path)) is not None}
    return sorted(matching, key=matching.__getitem__, reverse=True)[::-1]


def matches_any(keys: Iterable[Key], path: str) -> bool:
    return any(match(key, path) is not None for key in keys)


def require_matches(keys: Iterable[Key], paths: Iterable[str], argument: str) -> None:
    """Refuse a key that matches no path. `argument` is where it was given, such as "tol"."""
    paths = list(paths)
    for key in keys:
        if all(match(key, path) is None for path in paths):
            raise ValueError(
                f"the key {key!r} of {argument} matches no part of the value. "
                + _available(key, paths)
            )


def key_of(path: str) -> str:
    """Return the dotted key that spells a whole path."""
    return ".".join(_names(path))


def keys_for(unwanted: Collection[str], paths: Iterable[str]) -> list[str]:
    """Return few keys of `ignore` that leave out the `unwanted` paths and no others, if any do."""
    kept = set(paths).difference(unwanted)
    chosen: list[str] = []
    for path in unwanted:
        if matches_any(chosen, path):
            continue
        # The outermost part comes first, so that one key takes a whole list of times.
        parts = (key_of(path[: step.end()]) for step in _STEP.finditer(path))
        key = next((x for x in parts if not any(match(x, other) for other in kept)), None)
        # The numbers of a frame are its result, and a text's words can't be ignored by a key.
        if (
            not kept
            or key is None
            or key.rpartition(".")[2] in (DATA, "words", "lines", "spelling")
        ):
            return []
        chosen.append(key)
    return chosen


def shared_depth(path: str, other: str) -> int:
    """Return how many names two paths have in common from their start."""
    pairs = zip(_names(path), _names(other), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def step_order(step: str) -> tuple[str, float]:
    """Return a sort key under which the keys 9 and 10 keep that order."""
    if step.startswith("['"):  # most keys are strings, and an exception for each takes time
        return step, 0
    try:
        return "[0", float(step[1:-1]) if step[1:-1] != "nan" else 0
    except ValueError:
        return step, 0


def _available(key: Key, paths: list[str]) -> str:
    known = list(dict.fromkeys(key_of(path) for path in paths if path))
    if not known:
        return "The value is a single array, which has no keys."
    if len(known) > _MOST_LISTED:
        nearest = get_close_matches(str(key), known, _MOST_LISTED, cutoff=0)
        return f"Of its {len(known):,} keys, the nearest are {', '.join(map(repr, nearest))}."
    return f"Its keys are {', '.join(map(repr, known))}."


@lru_cache(maxsize=4096)
def _names(path: str) -> Names:
    return tuple(name for step in _STEP.findall(path) for name in _step_names(step))


@lru_cache(maxsize=4096)
def _step_names(step: str) -> Names:
    if _FLOAT.fullmatch(step):
        return (step,)
    try:
        text = ast.literal_eval(step) if step.startswith(("'", '"')) else step
    except (SyntaxError, ValueError):
        text = step
    return tuple(str(text).split("."))


@lru_cache(maxsize=1024)
def _readings(key: str) -> frozenset[Names]:
    """Return each way to read a key.

    Brackets may be part of a name, as in "speed [m/s]", or steps, as in "layers[0].bias".
    """
    stepwise: list[str] = []
    for number, piece in enumerate(_STEP.split(key)):
        stepwise += _step_names(piece) if number % 2 else filter(None, piece.split("."))
    return frozenset({tuple(key.split("."))} | ({tuple(stepwise)} if "[" in key else set()))


def _matches(key: Names, names: Names, at: int, so_far: Specificity) -> Iterator[Specificity]:
    """Yield each way in which the rest of a key matches the names from `at` on."""
    if not key:
        yield so_far
    elif key[0] == "**":
        for later in range(at, len(names) + 1):
            yield from _matches(key[1:], names, later, so_far)
    elif at < len(names):
        # Only a float keeps its dot, so that the key 5 doesn't match 0.5.
        used = 2 if "." in names[at] and ".".join(key[:2]) == names[at] else 1
        pattern = ".".join(key[:used])
        if _glob(pattern).fullmatch(names[at]):
            spelled = len(pattern) - pattern.count("*") - pattern.count("?")
            now = Specificity(
                at + 1 if spelled else so_far.depth,
                so_far.whole_names + (pattern == names[at]),
                so_far.characters + spelled,
            )
            yield from _matches(key[used:], names, at + 1, now)
        if names[at] == DATA:
            yield from _matches(key, names, at + 1, so_far)


@lru_cache(maxsize=1024)
def _glob(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), re.DOTALL)
