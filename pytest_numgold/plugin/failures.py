"""Reads what a failed report says, for the reports that this plugin writes."""

import traceback
from pathlib import Path
from typing import Any

import pytest

from pytest_numgold.report import words
from pytest_numgold.results import TestError
from pytest_numgold.runtime.imports import Author, author_of
from pytest_numgold.store.layout import path_from

# Every failed test sends its message to the controller, and one may hold a whole dataset.
_LONGEST_MESSAGE = 100_000
_PACKAGE = Path(__file__).parents[1]


def message_of(report: pytest.TestReport) -> str:
    """Return the message of a failed report, without its traceback."""
    crash = getattr(report.longrepr, "reprcrash", None)
    # xdist reports a crashed worker as a plain string, and `longreprtext` puts a banner before it.
    text = report.longrepr if isinstance(report.longrepr, str) else report.longreprtext
    return words.clipped(str(crash.message if crash else text), _LONGEST_MESSAGE)


def error_of(report: pytest.TestReport, call: pytest.CallInfo[Any], root: Path) -> TestError:
    """Describe a failed phase, with the last place in the project that its exception passed."""
    error = TestError(message_of(report), call.when)
    if call.excinfo is None:
        return error
    places = [(x.f_code.co_filename, line) for x, line in traceback.walk_tb(call.excinfo.tb)]
    is_ours = Path(places[-1][0]).is_relative_to(_PACKAGE)
    error.is_mismatch = is_ours and isinstance(call.excinfo.value, AssertionError)
    own = [(file, line) for file, line in places if author_of(file) is Author.PROJECT]
    if own:
        file, line = own[-1]
        error.place = f"{path_from(root, Path(file))}:{line}"
    return error
