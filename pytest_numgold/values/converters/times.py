"""These converters are for dates, durations and time zones. Equal instants get one unit."""

from contextlib import suppress
from datetime import date, datetime, timedelta, timezone, tzinfo
from typing import Any

import numpy as np

from pytest_numgold.values.converters.converter import Converter, subclass_of
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Exact

# In order of preference. Microseconds span 292,000 years each way, and nanoseconds only 292.
_ATTOSECONDS = {
    "us": 10**12,
    "ns": 10**9,
    "ps": 10**6,
    "fs": 10**3,
    "as": 1,
    "ms": 10**15,
    "s": 10**18,
    "m": 60 * 10**18,
    "h": 3600 * 10**18,
    "D": 86400 * 10**18,
    "W": 7 * 86400 * 10**18,
}
_LARGEST_TICK = 2**63 - 1
_LONGEST_IN_MICROSECONDS = timedelta(microseconds=_LARGEST_TICK)


def in_standard_unit(times: Array) -> Array:
    """Return times in the first unit that holds each exactly, whatever unit they had."""
    kind = times.dtype.kind
    unit, count = np.datetime_data(times.dtype)
    known = ~np.isnat(times)
    if not known.any():
        return np.full(times.shape, "NaT", f"{kind}8[us]")
    if unit not in _ATTOSECONDS:
        # As durations, months and years have no length in days.
        finer = times if unit == "generic" else _cast(times, "M8[D]" if kind == "M" else "m8[M]")
        if finer is None:
            return times
        return in_standard_unit(finer) if kind == "M" else finer
    if (unit, count) == ("us", 1):
        return times
    # In integers, because NumPy's own casts overflow without a word.
    ticks = times[known].astype(np.int64)
    common = int(np.gcd.reduce(ticks))
    multiples = ticks // (common or 1)
    step = common * count * _ATTOSECONDS[unit]
    farthest = int(np.abs(multiples).max()) * step
    for name, length in _ATTOSECONDS.items():
        if step % length == 0 and farthest // length <= _LARGEST_TICK:
            standard = np.full(times.shape, "NaT", f"{kind}8[{name}]")
            standard.view(np.int64)[known] = multiples * (step // length)
            return standard
    return times


def _cast(times: Array, dtype: str) -> Array | None:
    """Cast times, or return None on an overflow, for which NumPy raises only from 2.5."""
    with suppress(OverflowError):
        cast = times.astype(dtype)
        if np.array_equal(cast.astype(times.dtype), times, equal_nan=True):
            return cast
    return None


def in_one_array(times: list[Any]) -> Array | None:
    """Join times of several units into one array, or return None if no unit holds them all."""
    scalars = [in_standard_unit(np.asarray(time)) for time in times]
    try:
        together = np.array(scalars, np.result_type(*{scalar.dtype for scalar in scalars}))
        pairs = zip(together, scalars, strict=True)
        intact = all(np.array_equal(x.astype(y.dtype), y, equal_nan=True) for x, y in pairs)
    except (TypeError, OverflowError):
        return None
    return together if intact else None


def as_numpy_time(value: Any) -> Any:
    """Return a date or a duration of Python or pandas as one of NumPy, in UTC."""
    if hasattr(value, "to_numpy"):
        return value.to_numpy()
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(timezone.utc).replace(tzinfo=None)
    return np.timedelta64(value) if isinstance(value, timedelta) else np.datetime64(value)


def zoned(utc: Any, zone: tzinfo | str | None) -> Any:
    return utc if zone is None else {"utc": utc, "zone": Exact(_zone_name(zone))}


def _zone_name(zone: tzinfo | str) -> str:
    """Return a name that is the same on every machine, whichever library made the zone."""
    if isinstance(zone, str | timezone):
        return str(zone)
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if file := getattr(zone, "_filename", None):  # dateutil
        return str(file).rpartition("zoneinfo/")[2]
    offset = zone.utcoffset(None)
    return type(zone).__qualname__ if offset is None else str(timezone(offset))


def _duration(value: timedelta) -> Any:
    fits = hasattr(value, "to_numpy") or abs(value) <= _LONGEST_IN_MICROSECONDS
    return as_numpy_time(value) if fits else repr(value)


def _instant(value: date) -> Any:
    return zoned(as_numpy_time(value), getattr(value, "tzinfo", None))


def _time_of_day(value: Any) -> str:
    zone = "" if value.tzinfo is None else f" {_zone_name(value.tzinfo)}"
    return f"time({value.replace(tzinfo=None).isoformat()}{zone})"


CONVERTERS = (
    Converter(subclass_of("datetime", "date"), _instant, stacks=True),
    Converter(subclass_of("datetime", "timedelta"), _duration),
    Converter(subclass_of("datetime", "time"), _time_of_day),
    Converter(subclass_of("cftime", "datetime"), lambda x: f"{x.isoformat()} ({x.calendar})"),
)
