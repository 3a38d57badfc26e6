"""A review accounts for every edit, also for those that moved no value."""

from collections.abc import Sequence

from pytest_numgold.capture.names import DRAWN
from pytest_numgold.capture.value import ValueId
from pytest_numgold.edits.diff import Diff, changed_lines
from pytest_numgold.edits.source import Edit
from pytest_numgold.moved import Ground, Judgement, OtherEdit, State, Verdict
from pytest_numgold.moves.blame import Blame
from pytest_numgold.moves.edits import place_of
from pytest_numgold.moves.find import Moves
from pytest_numgold.moves.history import Kind
from pytest_numgold.rerun.protocol import Status
from pytest_numgold.results import TestRun

_UNCOMPARED = Judgement(Verdict.UNDECIDED, Ground.UNCOMPARED)
_BY_CONCERN = (State.INTERNAL, State.UNOBSERVED, State.SAME, State.NOT_RUN)


def account_for_edits(diff: Diff, tests: Sequence[TestRun], found: Moves) -> list[OtherEdit]:
    """Return the edits that have no verdict. One that wasn't compared is added to the findings."""
    evidence, findings = found.evidence, found.findings
    assert evidence is not None
    guilty = [edit.whole or edit for blame in findings.blames for edit in blame.edits]
    named = {*guilty, *diff.needs(guilty)}
    others = [edit for edit in diff.edits if edit not in named]
    evidence.gather_for(others)
    stopped = {x for x, y in found.histories.items() if y.olds[0].has_stopped(y.session)}
    # A test that the base doesn't collect has a parameter in its id that only the branch gives.
    absent = [x for x in stopped if found.histories[x].olds[0].status is Status.ABSENT]
    with_gaps = _tests_with_gaps(tests, found)
    states: dict[Edit, State] = {}
    for edit in others:
        state, own = evidence.state(edit, stopped), evidence.tests_of(edit)
        if state is State.INTERNAL and edit.is_function and absent and not own:
            state, own = None, absent
        if state is None:
            judgements = {ValueId(test, ""): _UNCOMPARED for test in own}
            findings.blames.append(Blame((place_of(edit, diff),), judgements, frozenset([edit])))
        elif state is State.INTERNAL and not with_gaps.isdisjoint(own):
            states[edit] = State.UNOBSERVED
        else:
            states[edit] = state
    return [
        OtherEdit(
            file=edit.file,
            lines=changed_lines(edit),
            definition=edit.definition,
            state=_through_users(edit, states),
            is_addition=edit.old is None,
            is_removal=edit.new is None,
            lines_not_run=list(evidence.lines_not_run(edit)),
        )
        for edit in states
    ]


def _tests_with_gaps(tests: Sequence[TestRun], found: Moves) -> set[int]:
    """Return the tests that may see a move which was left out, or which no edit accounts for."""
    gaps = {value.test for value in found.findings.unexplained}
    gaps |= {move.id.test for move in found.moves if move.kind in (Kind.VARIES, Kind.ONE_SIDED)}
    return gaps | {
        x for x, run in enumerate(tests) if run.watched and DRAWN in run.watched.left_out
    }


def _through_users(edit: Edit, states: dict[Edit, State]) -> State:
    """Return an edit's state. What only one version has takes that of the edits which use it."""
    is_one_sided = edit.old is None or edit.new is None
    if not is_one_sided or states[edit] is State.NOT_RUN:
        return states[edit]
    of_users = {
        state
        for user, state in states.items()
        if user.old is not None
        and user.new is not None
        and user.definition is not None
        and not edit.names.isdisjoint(user.old_words if edit.new is None else user.new_words)
    }
    if edit.is_code:  # which has run, whatever they did
        of_users.discard(State.NOT_RUN)
    return next((x for x in _BY_CONCERN if x in of_users), states[edit])
