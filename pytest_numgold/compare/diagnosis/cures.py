"""The argument of `assert_golden` that accepts a mismatch, as the end of its diagnosis."""

import json

from pytest_numgold.compare.differences import Difference
from pytest_numgold.compare.equivalences import BuiltIn
from pytest_numgold.values.keys import key_of


def by_rule(found: Difference, rule: BuiltIn) -> str:
    return _cure(found, "compare", repr(rule))


def by_atol(found: Difference, atol: float) -> str:
    return _cure(found, "atol", f"{atol:g}")


def _cure(found: Difference, argument: str, setting: str) -> str:
    # None of them softens a bitwise check, which is all that a tolerated array has failed.
    if found.tolerated:
        return ""
    return f"; to accept that, pass {keyword(argument, found.path, setting)}"


def keyword(argument: str, path: str, setting: str) -> str:
    """By key, so that the other parts of the value stay as strict as they are."""
    return f"{argument}={{{quoted_key(path)}: {setting}}}" if path else f"{argument}={setting}"


def quoted_key(path: str) -> str:
    return json.dumps(key_of(path), ensure_ascii=False)
