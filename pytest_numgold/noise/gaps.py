"""These functions say how far two versions of a value lie apart, and on which scale."""

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal

import numpy as np

from pytest_numgold.compare.diagnosis.causes import coarsest_fit
from pytest_numgold.compare.rounding import looks_like_rounding
from pytest_numgold.moved import Example
from pytest_numgold.noise.backends import rms
from pytest_numgold.noise.measure import Scale
from pytest_numgold.values.dtypes import Array, FloatFormat, dtype_name, float_format

# These are the arrays of one value in one run, by their paths.
Arrays = Mapping[str, Array]

# Elements within a factor of about 1,000 are judged together, as one range of sizes.
_BINADES = 10


def moved_paths(old: Arrays, new: Arrays) -> list[str]:
    """Return the paths of the numeric arrays that have one shape in both, but other numbers."""
    paths = [path for path in old if has_form_of(new.get(path), old[path])]
    return [path for path in paths if gaps_between(*flat_numbers(old[path], new[path])).any()]


def are_near(old: Arrays, new: Arrays) -> bool:
    """Tell with no probe whether each old array has a new one that looks like its rounding."""
    for path, array in old.items():
        if not has_form_of(new.get(path), array):
            return False
        magnitude = scale_of(array, new[path]).magnitude
        if not looks_like_rounding(
            largest_gap(array, new[path]), magnitude, dtype_name(array.dtype)
        ):
            return False
    return True


def largest_gap(first: Array, second: Array) -> float:
    return float(gaps_between(*flat_numbers(first, second)).max(initial=0))


def scale_of(old: Array, new: Array, *, as_computed: bool = True) -> Scale:
    """Return the scale of two versions of an array.

    Its precision is their dtype's or, `as_computed`, a lesser one that their numbers fit, as when a
    float32 loss is returned as a Python float.
    """
    formats = [limits for limits in map(format_of, (old, new)) if limits]
    limits = max(formats, key=lambda x: x.eps, default=_limits("float64"))
    finite = [x[np.isfinite(x)] for x in flat_numbers(old, new)]
    magnitude = max(float(np.abs(x).max(initial=0)) for x in finite)
    if as_computed and formats and (fit := coarsest_fit(finite, "float64")):
        limits = max(limits, _limits(fit), key=lambda x: x.eps)
    return Scale.of(limits._replace(largest=math.inf), magnitude)


def has_form_of(array: Array | None, other: Array) -> bool:
    """Tell whether two arrays can be subtracted element by element."""
    if array is None or array.shape != other.shape:
        return False
    return _is_numeric(array) and _is_numeric(other)


def _is_numeric(array: Array) -> bool:
    """Tell numbers from contents, such as text, times and the integers that no float holds."""
    if array.dtype.kind in "iu":
        return max(int(array.max(initial=0)), -int(array.min(initial=0))) <= 2**53
    return array.dtype.kind not in "OmM"


def format_of(array: Array) -> FloatFormat | None:
    return float_format(dtype_name(array.dtype)) if _is_numeric(array) else None


def _limits(dtype: str) -> FloatFormat:
    limits = float_format(dtype)
    assert limits is not None
    return limits


def eps_of(array: Array) -> float:
    limits = format_of(array)
    return limits.eps if limits else 0.0


def flat_numbers(*arrays: Array) -> list[Array]:
    is_complex = any(array.dtype.kind == "c" for array in arrays)
    dtype = np.result_type(complex if is_complex else float, *_extended(arrays))
    return [array.astype(dtype).ravel() for array in arrays]


def _extended(arrays: Iterable[Array]) -> list[np.dtype[np.generic]]:
    return [array.dtype for array in arrays if array.dtype.char in "gG"]


@np.errstate(all="ignore")
def gaps_between(first: Array, second: Array) -> Array:
    """Return how far each pair of elements is apart. That is infinite if only one is finite."""
    are_same = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(are_same, 0, np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf))


def relative_move(old: Array, new: Array) -> float:
    return rms(gaps_between(new, old)) / size_of(old, new)


def size_of(*arrays: Array) -> float:
    return max(rms(np.abs(array[np.isfinite(array)])) for array in arrays) or 1.0


@np.errstate(all="ignore")
def size_ranges(old: Array, new: Array) -> list[Array]:
    """Return masks: one of all elements, and one for each range of sizes in which some moved."""
    ranges = np.log2(np.fmax(np.abs(old), np.abs(new))) // _BINADES
    moved = np.unique(ranges[np.isfinite(ranges) & (gaps_between(new, old) > 0)])
    masks = [ranges == each for each in moved]
    return [np.ones(old.size, bool), *(mask for mask in masks if not mask.all())]


def example_of(old: Arrays, new: Arrays, path: str, move: float = math.inf) -> Example | None:
    """Return the element of one array that moved most, in the range of sizes that moved so far."""
    first, second = old.get(path), new.get(path)
    if first is None and second is None:
        return None
    if first is None or second is None or first.shape != second.shape:
        return Example(path, None, _form(first), _form(second))
    if has_form_of(first, second):
        before, after = flat_numbers(first, second)
        ranges = size_ranges(before, after) if math.isfinite(move) else [np.ones(first.size, bool)]
        part = min(ranges, key=lambda x: abs(relative_move(before[x], after[x]) - move))
        gaps = np.where(part, gaps_between(after, before), 0)
    else:
        pairs = zip(first.ravel().tolist(), second.ravel().tolist(), strict=True)
        gaps = np.array([a != b for a, b in pairs])
    if not gaps.any():
        return (
            None
            if first.dtype == second.dtype
            else Example(path, None, _form(first), _form(second))
        )
    index = tuple(map(int, np.unravel_index(gaps.argmax(), first.shape)))
    return Example(path, index, _shown(first[index]), _shown(second[index]))


def _form(array: Array | None) -> str:
    if array is None:
        return "missing"
    if array.shape == ():
        return str(_shown(array[()]))
    return f"{'text' if array.dtype.kind == 'O' else dtype_name(array.dtype)}{list(array.shape)}"


def _shown(element: object) -> float | str:
    """Return a finite real number by its shortest digits, and anything else as text."""
    if isinstance(element, np.generic) and element.dtype.kind in "iu":
        return int(str(element))
    if isinstance(element, int):  # it may have more digits than `str` takes
        return str(Decimal(element))
    text = str(element)
    is_float = isinstance(element, np.generic) and float_format(dtype_name(element.dtype))
    if is_float and not isinstance(element, np.complexfloating) and math.isfinite(float(text)):
        return float(text)
    return text
