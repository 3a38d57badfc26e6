"""`assert_golden` captures a value, checks it, and raises. It starts no process."""

import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from msgspec.structs import replace

from pytest_numgold.check.capture import (
    Capture,
    flatten_for,
    pickled_rules,
    refuse_file_name,
    stage,
    warn_of_nans,
)
from pytest_numgold.check.context import Role
from pytest_numgold.check.current import RunningTest, require_test
from pytest_numgold.check.decide import Decision, decide, records_for
from pytest_numgold.check.stored import check_stored, tolerance_notices
from pytest_numgold.compare.differences import Difference
from pytest_numgold.compare.findings import Line
from pytest_numgold.compare.options import (
    AbsoluteTolerance,
    Compare,
    Ignore,
    Options,
    Tolerance,
    ignored_keys,
    make_options,
)
from pytest_numgold.compare.values import Comparison
from pytest_numgold.environment.fields import Environment
from pytest_numgold.environment.matching import on_accelerator, voids_bitwise
from pytest_numgold.errors import DamagedGoldenError, GoldenError
from pytest_numgold.report.failure import failure_text, missing_text
from pytest_numgold.results import Check, GpuDraws, Notice, Reason, Topic
from pytest_numgold.runtime.determinism import is_deterministic
from pytest_numgold.runtime.real_open import real_files
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.jsontext import FORMAT_VERSION
from pytest_numgold.store.manifest import Entry
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.staged import MOST_REPEATS, StagedCapture
from pytest_numgold.values.leaf import Leaves, snapshot
from pytest_numgold.values.walk import Flattened, flatten_ignoring

__tracebackhide__ = True


def assert_golden(
    value: object,
    name: str | None = None,
    *,
    tol: Tolerance = None,
    floor: Tolerance = None,
    rtol: Tolerance = None,
    atol: AbsoluteTolerance = None,
    bitwise: bool | None = None,
    ignore: Ignore = None,
    compare: Compare = None,
    store: Literal["whole", "sketch"] | None = None,
) -> None:
    """Compare `value` with its golden: bitwise in a recorded environment, else within tolerance.

    The tolerances and `compare` take one setting for the whole value, or a dict of them by key.

    Args:
        value: Any nest of arrays, tensors, numbers and strings, or a trace. A `Path` stands for the
            contents of that file or folder.
        name: Unique within the test. Unnamed calls go by their order.
        tol, floor: Allow `|a - ref| <= tol * max(floor, max|ref|)` in each array.
        rtol, atol: Allow `|a - ref| <= atol + rtol * |ref|` instead. `atol` may be an array.
        bitwise: False for a value that varies from run to run, so that the tolerance applies in
            recorded environments too. A recording finds that by itself where only the last bits
            vary, unless this is True.
        ignore: Keys of parts that are neither stored nor compared. For text, also globs of lines.
        compare: A rule of `up_to`, or a function of `(actual, reference)` that returns the actual
            array aligned to the reference. It applies before the comparison within tolerance.
        store: "sketch" keeps digests and a sketch in place of large arrays.
    """
    test = require_test("assert_golden")
    try:
        options = make_options(
            tol=tol,
            floor=floor,
            rtol=rtol,
            atol=atol,
            bitwise=bitwise,
            ignore=ignore,
            compare=compare,
            store=store,
        )
        _refuse_under_given()
        name = test.claim(name)
        with real_files():
            capture, leaves = _capture(test, value, name, options)
            if test.on_golden:
                test.on_golden(name, leaves or capture.leaves)
            if check := _check(test, capture):
                if check.method == "recording" and test.context.role is not Role.CHILD:
                    refuse_file_name(capture)
                test.checks.append(check)
                _note_lacking_parts(test, capture, leaves)
                _stage(test, capture, check)
                _raise_if_failed(test, check)
    except Exception as error:
        test.note_failure(str(name or "an unnamed call"), error)
        raise


def _refuse_under_given() -> None:
    if (
        "hypothesis.control" in sys.modules
        and sys.modules["hypothesis"].currently_in_test_context()
    ):
        raise GoldenError(
            "assert_golden can't run under @given, whose inputs change between runs. "
            "Use @golden_given, which stores them."
        )


def _capture(
    test: RunningTest, value: object, name: str, options: Options
) -> tuple[Capture, Leaves | None]:
    """Read the value as its golden was recorded, or afresh under `--regen-goldens`.

    The second result is what a recording would store today, or None if it would refuse the value.
    """
    layers = [*test.marked(), options]
    entry = None if test.context.settings.regenerates else _readable_entry(test, name)
    older = flatten_for(entry, value, layers)
    fresh: Flattened | None = None
    if older is None:
        flat = fresh = flatten_ignoring(value, ignored_keys(layers))
    elif older.is_whole:
        flat = fresh = older
    else:
        flat = older
        with suppress(TypeError, ValueError):
            fresh = flatten_ignoring(value, ignored_keys(layers))
    paths = [*flat.paths, *fresh.paths] if fresh and fresh is not flat else flat.paths
    options.require_matches(paths)
    test.paths.update(paths)
    environment = test.environment({leaf.device for leaf in flat.leaves.values()})
    capture = Capture(
        name=name,
        value=flat,
        environment=environment,
        options=layers,
        varies=_why_it_varies(test, layers, entry, environment),
        case=test.case,
        given=value,
        like=entry,
        format=entry.format if entry and older else FORMAT_VERSION,
    )
    return capture, fresh.leaves if fresh else None


def _why_it_varies(
    test: RunningTest, layers: list[Options], entry: Entry | None, environment: Environment
) -> Reason | None:
    """Return why a value's bits aren't expected to repeat, or None if they are."""
    if _asks_for_bits(layers) is False:
        return Reason.VARIES
    if voids_bitwise(environment):
        return Reason.CUDNN_BENCHMARK
    if entry and _has_varied(test, entry, environment) and not _must_repeat(test, layers):
        return Reason.MEASURED_VARIATION
    return None


def _asks_for_bits(layers: Sequence[Options]) -> bool | None:
    return next((x.bitwise for x in reversed(layers) if x.bitwise is not None), None)


def _must_repeat(test: RunningTest, layers: Sequence[Options]) -> bool:
    return bool(test.context.settings.repeat > 1 or _asks_for_bits(layers) or is_deterministic())


def _has_varied(test: RunningTest, entry: Entry, environment: Environment) -> bool:
    """Tell whether a recording has found the value's last bits to vary in this environment."""
    if any(record.varies for record in entry.records):
        with suppress(DamagedGoldenError):
            look_up = test.context.folder.environment
            return records_for(entry, test.case, environment, look_up).varies
    return False


def _readable_entry(test: RunningTest, name: str) -> Entry | None:
    """Return the stored entry. Its check, or the recording, deals with one that can't be read."""
    with suppress(GoldenError):
        return test.entry(name)
    return None


def _note_lacking_parts(test: RunningTest, capture: Capture, fresh: Leaves | None) -> None:
    if capture.format < FORMAT_VERSION and (fresh is None or fresh.keys() - capture.leaves.keys()):
        text = f"the golden {capture.name!r} lacks parts of its value. --regen-goldens adds them."
        test.notices.append(Notice(Topic.OLD_FORMAT, text))


def _check(test: RunningTest, capture: Capture) -> Check | None:
    """Check a capture. Before the last run of `--golden-repeat`, only a variation counts."""
    if (varied := _check_repeat(test, capture)) or test.is_extra_repeat:
        return varied
    context = test.context
    is_reported = bool(context.settings.report)
    if context.settings.regenerates or context.role is Role.CHILD:
        return _unchecked(capture, "recording", is_reported)
    if entry := test.entry(capture.name):
        check = _check_entry(test, capture, entry)
    else:
        check = _unchecked(
            capture, "recording" if context.settings.adds else "missing", is_reported
        )
    # A test that has other goldens wasn't renamed.
    if check.passed or (test.manifest and not entry):
        return check
    from pytest_numgold.unused.renames import renames_in

    move = renames_in(test.collected).find(test.key, capture, is_missing=not entry)
    return replace(check, move=move)


def _unchecked(
    capture: Capture, method: Literal["recording", "missing"], is_reported: bool
) -> Check:
    return Check(
        name=capture.name,
        method=method,
        passed=method == "recording",
        environment=capture.environment,
        digests=capture.digests if is_reported and not capture.varies else {},
    )


def _check_repeat(test: RunningTest, capture: Capture) -> Check | None:
    """Return the failed check of a value that differs from that of the first repeat."""
    if test.repeat is None:
        return None
    earlier = test.repeat.values.get(capture.name)
    if earlier is None:
        test.repeat.values[capture.name] = snapshot(capture.leaves)
        return None
    settings = test.context.settings
    comparison = Comparison(capture.rules, settings.defaults, pictures=bool(settings.report))
    if not (failures := comparison.run_live(capture.leaves, earlier, bitwise=not capture.varies)):
        return None
    return Check(
        name=capture.name,
        method="repeat",
        passed=False,
        environment=capture.environment,
        differences=failures,
        traced=capture.traced,
    )


def _check_entry(test: RunningTest, capture: Capture, entry: Entry) -> Check:
    context = test.context
    name = capture.name
    rest = entry.without(capture.ignore)
    golden = Golden(rest, context.folder, manifest_path(test.key), test.case)
    check = check_stored(capture, golden, context.settings)
    if context.settings.report or context.settings.reruns_failures:
        check = replace(check, golden=entry.revision(test.case))
    if not check.passed:
        check = replace(check, gpu_draws=_gpu_draws(test, check, entry))
    remarks = []
    if rest is not entry and len(rest.records_of(test.case)) < len(entry.records_of(test.case)):
        remarks.append(
            f"the golden {name!r} holds parts that are now ignored, so some of its "
            "records can't be used. --add-goldens deletes those parts and records it again."
        )
    if not context.owner.has_project_of(entry, test.key):
        remarks.append(
            f"{name!r} was checked against a golden of another project that shares the "
            "folder. --regen-goldens records this project's own beside it."
        )
    test.notices += [Notice(Topic.RECORD, text) for text in remarks]
    if check.method == "tolerance":
        notices = list(tolerance_notices(check, capture, golden))
        if context.settings.against:
            test.tolerance_notices[name] = notices
        else:
            test.notices += notices
    return check


def _gpu_draws(test: RunningTest, check: Check, entry: Entry) -> GpuDraws | None:
    """Tell where random numbers were drawn on a GPU, if that may be why a check has failed."""
    is_elsewhere = any(name in ("device", "gpu") for name, _, _ in check.drift)
    if not is_elsewhere or all(found.problem or found.tolerated for found in check.failures):
        return None
    if test.gpus.has_drawn:
        return "here"
    if entry.has_gpu_draws:
        return "in the recording"
    return (
        "perhaps here" if on_accelerator(check.environment) and test.gpus.may_have_drawn else None
    )


def _stage(test: RunningTest, capture: Capture, check: Check) -> None:
    """Stage a capture for the commit of a recording, or for the comparison with other runs."""
    staging = test.context.staging
    settings = test.context.settings
    if not (staging and (settings.commits or settings.reruns_failures)):
        return
    if not (check.passed or (settings.reruns_failures and check.golden)):
        return
    is_rerun = test.context.role is Role.CHILD
    staged = stage(capture, staging, test.key, is_rerun=is_rerun)
    if settings.commits and not is_rerun:
        entry = _readable_entry(test, capture.name)
        if entry and settings.regenerates:
            staged.conversion = _conversion(test, capture, entry)
            if staged.conversion == []:
                staged.entry.converted_from = entry.reference
        staged.own_rules = pickled_rules(capture)
        staged.entry.has_gpu_draws = test.gpus.has_drawn
        staged.must_repeat = _must_repeat(test, capture.options)
        _ask_for_probes(test, staged, entry)
    if settings.against:
        staged.line = _calling_line()
    test.captures.append(staged)
    if check.method == "recording" and not is_rerun:
        warn_of_nans(capture, staged.entry.arrays)


def _conversion(test: RunningTest, capture: Capture, entry: Entry) -> list[Difference] | None:
    """Return what moved since a golden was recorded, if its format read the value otherwise."""
    if entry.format == FORMAT_VERSION:
        return None
    older = capture.read_like(entry)
    # The recording repairs damage, and the test's rules may be meant for the new parts.
    with suppress(DamagedGoldenError, ValueError):
        if older.format == entry.format and not older.is_stored_like(capture):
            rest = entry.without(older.ignore)
            golden = Golden(rest, test.context.folder, manifest_path(test.key), test.case)
            check = check_stored(older, golden, test.context.settings)
            return [found for found in check.differences if found.changed or found.failed]
    return None


def _ask_for_probes(test: RunningTest, staged: StagedCapture, entry: Entry | None) -> None:
    """Note which reruns the recording may need. It knows for certain only at its end."""
    settings = test.context.settings
    if not settings.probes:
        return
    has_varied = bool(entry and staged.digests and _has_varied(test, entry, staged.environment))
    is_new = entry is None or bool(staged.case and staged.case not in entry.cases)
    has_new_bits = is_new or has_varied or not (entry and _has_known_bits(test, staged, entry))
    staged.wants_probes = settings.calibrate or is_new or (has_new_bits and settings.regenerates)
    if has_varied:
        staged.repeats = MOST_REPEATS
    elif staged.wants_probes or (has_new_bits and staged.digests):
        # Races are common on a GPU, and one repeat may miss them.
        staged.repeats = 2 if on_accelerator(staged.environment) else 1


def _has_known_bits(test: RunningTest, staged: StagedCapture, entry: Entry) -> bool:
    with suppress(DamagedGoldenError):
        look_up = test.context.folder.environment
        records = records_for(entry, staged.case, staged.environment, look_up)
        is_known = decide(staged, records) in (Decision.SAME, Decision.KNOWN)
        return is_known and entry.structure.keys() == staged.entry.structure.keys()
    return False


def _calling_line() -> Line | None:
    """Return the line of the user's code that made the assertion."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith("pytest_numgold."):
            return Line(frame.f_code.co_filename, number)
    return None


def _raise_if_failed(test: RunningTest, check: Check) -> None:
    if check.method == "missing":
        file = test.context.files.show(manifest_path(test.key))
        raise AssertionError(missing_text(check.name, file, check.move))
    if not check.passed:
        raise AssertionError(failure_text(check, is_explained=test.context.settings.explain))
