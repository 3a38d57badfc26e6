"""Short names that tell environments apart."""

from collections.abc import Sequence
from itertools import combinations

from pytest_numgold.environment.matching import drift, prominence, width_of
from pytest_numgold.environment.record import Environment, environment_id

_LONGEST_VALUE = 48


def labels(environments: Sequence[Environment]) -> list[str]:
    """Each one's width and device, then what tells it from the others with the same."""
    places = [f"width {width_of(each)} on {each['device']}" for each in environments]
    details: list[dict[str, str]] = [{} for _ in environments]
    for first, second in combinations(range(len(environments)), 2):
        if places[first] != places[second]:
            continue
        if changes := drift(environments[first], environments[second]):
            told = details[first].keys() | details[second].keys()
            # A field that is already shown keeps the labels short.
            name, old, new = min(changes, key=lambda change: change[0] not in told)
            details[first][name], details[second][name] = old, new
    return [place + _in_brackets(each) for place, each in zip(places, details, strict=True)]


def _in_brackets(details: dict[str, str]) -> str:
    names = sorted(details, key=prominence)
    text = ", ".join(f"{name} {_shortened(details[name]) or 'unset'}" for name in names)
    return f" ({text})" if text else ""


def _shortened(value: str) -> str:
    """Ends with a digest, since two long values may differ anywhere."""
    if len(value) <= _LONGEST_VALUE:
        return value
    return f"{value[: _LONGEST_VALUE - 9]}...{environment_id({'value': value})[:6]}"
