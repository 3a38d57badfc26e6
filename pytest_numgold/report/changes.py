"""Groups changed goldens for review, and describes each."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_numgold.compare.differences import worst_first
from pytest_numgold.compare.pairing import point_to_blame
from pytest_numgold.report import words
from pytest_numgold.report.model import cause_in, natural
from pytest_numgold.results import Change, ChangeKind

# Real changes and weaker checks come before rounding.
_ORDER: tuple[ChangeKind, ...] = (
    "moved beyond tolerance",
    "changed",
    "weakened",
    "removed",
    "repaired",
    "added",
    "tolerance only",
    "moved to another test",
    "accepted",
    "moved within tolerance",
    "converted",
    "environments only",
    "unchanged",
)
# A larger group is shown by a few examples, so that rounding in many tests hides no real change.
_MOST_IN_FULL = 10
_EXAMPLES = 3
_MOST_WARNED = 100


class Group(NamedTuple):
    """A group holds the changes with the same action and the same likely cause."""

    action: ChangeKind
    cause: str | None
    changes: list[Change]  # those with a warning, and then those that moved furthest

    @property
    def share(self) -> float:
        return max(map(largest_share, self.changes))

    @property
    def heading(self) -> str:
        worst = self.share
        most = words.share(worst) if worst < 0.01 else f"up to {words.share(worst)}"
        used = f" (tolerance used: {most})" if 0 < worst < math.inf else ""
        return f"{len(self.changes):,} {self.action}{f': {self.cause}' if self.cause else ''}{used}"

    def examples(self) -> list[Change]:
        """Return the changes to show: all of a small group, and else the most important."""
        if len(self.changes) <= _MOST_IN_FULL:
            return self.changes
        warned = min(sum(map(needs_attention, self.changes)), _MOST_WARNED)
        is_real = self.action in _ORDER[:4]
        return self.changes[: max(warned, _MOST_IN_FULL if is_real else _EXAMPLES)]


def needs_attention(change: Change) -> bool:
    """Tell whether a change says more than the heading of its group."""
    return change.has_warning or bool(change.weakenings and change.action != "weakened")


def largest_share(change: Change) -> float:
    """Return the most of its tolerance that any array of a change has used."""
    return max((math.inf if x.problem else x.share for x in change.differences), default=0.0)


def groups_of(changes: Sequence[Change]) -> list[Group]:
    """Group changes by their action and cause, the most important group first."""
    groups: dict[tuple[ChangeKind, str | None], list[Change]] = {}
    listed = (change for change in changes if change.action != "unchanged" or change.notes)
    for change in sorted(
        listed, key=lambda x: (not needs_attention(x), -largest_share(x), natural(x.test))
    ):
        has_cause = change.differences and change.action != "weakened"
        cause = cause_in(change.differences) if has_cause else None
        groups.setdefault((change.action, cause), []).append(change)
    found = [Group(action, cause, members) for (action, cause), members in groups.items()]
    return sorted(found, key=lambda x: (_ORDER.index(x.action), -x.share, len(x.changes)))


def change_totals(changes: Sequence[Change]) -> str:
    totals = Counter(change.action for change in changes)
    text = ", ".join(f"{totals[action]:,} {action}" for action in _ORDER if totals[action])
    also = sum(bool(change.weakenings) for change in changes) - totals["weakened"]
    return f"{text}; {also:,} of those that moved also weakened" if also else text


def change_label(change: Change) -> str:
    return f"{change.old_test} -> {change.test}" if change.old_test else change.test


def change_lines(changes: Sequence[Change], *, all_of_them: bool) -> Iterator[str]:
    """Yield the totals, and then each group of changes."""
    yield change_totals(changes)
    for group in groups_of(changes):
        is_large = len(group.changes) > _MOST_IN_FULL
        shown = group.changes if all_of_them else group.examples()
        indent = "  " * (1 + is_large)
        if is_large:
            yield f"  {group.heading}"
        for change in shown:
            size = words.size(change.nbytes)
            yield f"{indent}{change.action}: {change_label(change)}  {change.name} ({size})"
            yield from (f"{indent}  {line}" for line in change_details(change))
        if len(shown) < len(group.changes):
            yield f"{indent}and {len(group.changes) - len(shown):,} more; -v lists them"


def change_details(change: Change) -> Iterator[str]:
    """Yield the lines that say what a golden no longer checks, and how far it has moved."""
    yield from (f"weaker: {text}" for text in change.weakenings)
    moved = change.differences
    shown = [point_to_blame(moved)] if change.traced and moved else worst_first(moved)[:3]
    for found in shown:
        label = change.name + found.path
        if found.problem:
            yield f"{label} {found.problem}"
            continue
        cause = f"; likely {found.diagnosis}" if found.diagnosis else ""
        if not math.isfinite(found.largest_error):
            yield f"{label} changed in {words.count(found.changed, 'element')}{cause}"
            continue
        yield (
            f"{label} moved by up to {found.largest_error:.3g}, {found.relative_error:.2g} of its "
            f"magnitude (tolerance used: {words.share(found.share)}){cause}"
        )
        if (worst := found.worst) and not (found.sketched or found.tolerated):
            place = f" at {words.index(worst.index)}" if worst.index else ""
            yield f"  worst{place}: old {worst.expected}, new {worst.actual}"
    if len(moved) > len(shown):
        yield f"and {words.count(len(moved) - len(shown), 'more array')}"
    yield from change.notes
