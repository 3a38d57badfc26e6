"""This module finds the checks that a test passed without."""

from collections.abc import Iterator

from pytest_numgold.check.current import RunningTest
from pytest_numgold.environment.matching import usual_width
from pytest_numgold.errors import GoldenError
from pytest_numgold.report import words
from pytest_numgold.report.commands import rm_command
from pytest_numgold.results import Notice, Topic
from pytest_numgold.store.manifest import Entry

CHILD_PROCESS = Notice(
    Topic.CHILD_PROCESS,
    "assert_golden was called in a child process, where it checks nothing. Return the value to "
    "the test, and assert it there.",
)
LATE_THREAD = Notice(
    Topic.LATE_THREAD,
    "a thread that calls assert_golden outlived the test, so that call checks nothing. Join the "
    "thread before the test ends.",
)
_MOST_NAMED = 5  # entries in one notice, so that it fits a line or two
_LONGEST_HEADLINE = 160


def swallowed(test: RunningTest) -> Iterator[Notice]:
    """Name the assertions that failed in a test that didn't."""
    for name, error in test.errors.items():
        headline = words.clipped(str(error).partition("\n")[0], _LONGEST_HEADLINE)
        yield Notice(
            Topic.SWALLOWED,
            f"the assertion {name} failed, but its {type(error).__name__} was swallowed before it "
            f"reached pytest: {headline}",
        )


def unreached(test: RunningTest) -> Iterator[Notice]:
    """Name the recorded entries that a test passed without asserting."""
    try:
        manifest = test.manifest
    except GoldenError as error:
        if not test.names:
            problem = str(error).partition("\n")[0]
            yield Notice(Topic.UNREACHED, f"it has a golden, but asserted nothing ({problem})")
        return
    if manifest is None or manifest.entries.keys() <= test.names.keys():
        return
    context = test.context
    reached = {context.owner.key_for(name, manifest) for name in test.names}
    own = context.owner.own_entries(manifest)
    environment = context.environment(set())
    devices = {str(x["device"]) for x in (environment, *(x.environment for x in test.checks))}
    here = test.width or usual_width(environment)
    all_widths = set().union(*(_widths(test, entry) for entry in own.values()))

    def belongs_here(entry: Entry) -> bool:
        widths = _widths(test, entry)
        conditional = entry.some_widths or (widths and widths < all_widths)
        on_this_device = not entry.records or any(x.device in devices for x in entry.records)
        in_this_case = not entry.cases or test.case in entry.cases
        return in_this_case and on_this_device and (not conditional or here in widths)

    if keys := [key for key, entry in own.items() if key not in reached and belongs_here(entry)]:
        listed = ", ".join(map(repr, keys[:_MOST_NAMED]))
        more = f" and {len(keys) - _MOST_NAMED:,} more" if keys[_MOST_NAMED:] else ""
        yield Notice(
            Topic.UNREACHED,
            f"the test passed without reaching its recorded {listed}{more}. "
            "If that is intended, delete what is no longer checked:",
            rm_command(context.address(test.key), keys),
        )


def _widths(test: RunningTest, entry: Entry) -> set[int | None]:
    """Return the widths at which the test's case has recorded an entry."""
    widths: set[int | None] = set()
    for record in (x for x in entry.records if x.case == test.case):
        if isinstance(record.width, int):
            widths.add(record.width)
        else:  # some pool had another
            widths.add(usual_width(test.context.folder.environment(record.environment) or {}))
    return widths
