"""A calibrated recording of one value, whose children run in this process."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from msgspec.structs import replace

from one_golden import KEY, OneGolden
from pytest_numgold import deterministic, results
from pytest_numgold.calibration.probed import VariationCause
from pytest_numgold.check.capture import stage
from pytest_numgold.check.context import Settings
from pytest_numgold.check.decide import Action
from pytest_numgold.record.plan import CaseRuns, Planner
from pytest_numgold.rerun.probes import run_probes
from pytest_numgold.rerun.protocol import Rerun, Status
from pytest_numgold.store.names import manifest_path

SETTINGS = Settings(action=Action.REGEN, calibrate=True)
TORCH = {"torch.version": torch.__version__}


class Recording(OneGolden):
    """It stands for `Reruns` too. `compute` takes the width, and returns the test's one value."""

    must_repeat = False

    def __init__(self, folder, compute, widths=(1,), fields=(), earlier_tests=0, **options):
        super().__init__(folder)
        self.compute, self.fields, self.options = compute, dict(fields), options
        self.has_forked, self.batches, self.said, self.conditions = True, [], [], None
        self.context = SimpleNamespace(staging=self.staging, settings=SETTINGS, root=folder)
        self.invocation = SimpleNamespace(say=self.said.append, cores=2)
        self.ledger = results.Ledger()
        for number in range(earlier_tests):
            self.ledger.add(results.TestRun(test=f"a.py::{number}", nodeid=f"{number}", width=1))
        runs = [replace(self.run(width), selected_widths=widths) for width in widths]
        for run in runs:
            self.ledger.add(run)
        self.probed = run_probes(self)
        captures = [run.captures[0] for run in runs]
        probes = self.probed.by_name(KEY).get("x", [])
        planner = Planner(self.folder, self.staging, manifest_path(KEY), SETTINGS)
        cause = self.probed.causes.get(KEY, VariationCause())
        case = CaseRuns(runs=captures, probes=probes, cause=cause, width_count=len(widths))
        plan = planner.plan(None, [case])
        self.entry, self.notes = plan.entry, " ".join(note.text for note in plan.notes)
        self.environments |= planner.known
        self.tolerances = [array.tolerance for array in self.entry.arrays]

    def run(self, width):
        capture = self.capture(self.compute(width), "a", **self.options)
        capture.environment.update(self.fields, **{"numpy.threads": width})
        staged = replace(stage(capture, self.staging, KEY), wants_probes=True, repeats=1)
        staged.must_repeat = self.must_repeat
        has_gpu = capture.environment["device"] != "cpu"
        facts = {"golden": KEY, "passed": True, "captures": [staged], "has_gpu": has_gpu}
        facts["has_torch"] = "torch.version" in self.fields
        return results.TestRun(test=KEY, nodeid=f"{KEY}[{width}]", width=width, **facts)

    def run_all(self, batches, on_progress):
        self.batches += [conditions for _, conditions in batches]
        return [[self.rerun(run, conditions) for run in runs] for runs, conditions in batches]

    def rerun(self, run, conditions):
        self.conditions = conditions
        try:
            with (
                deterministic() if conditions.options else nullcontext(),
                conditions.instrument or nullcontext() as observed,
            ):
                again = self.run(conditions.width or run.width)
        except ArithmeticError as error:
            return Rerun(status=Status.FAILED, details=repr(error))
        return Rerun(run=again, observed=observed)

    def end_forks(self):
        pass

    def capture(self, value, machine, case=None, fields=(), **options):
        capture = super().capture(value, machine, case, **options)
        capture.environment.update(fields)
        return capture

    def passes(self, value, fields=()):
        """Check a value on another machine."""
        return self.check(value, "b", fields=fields, **self.options).passed

    @property
    def widest(self):
        return max(x.atol if x.cap is None else x.cap for x in self.tolerances)
