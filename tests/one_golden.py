"""One golden in a folder, recorded and checked without pytest."""

import numpy as np

from pytest_numgold.check.capture import Capture, stage
from pytest_numgold.check.context import Settings
from pytest_numgold.check.decide import Action
from pytest_numgold.check.stored import check_stored
from pytest_numgold.compare.options import ignored_keys, make_options
from pytest_numgold.record.plan import CaseRuns, Planner
from pytest_numgold.results import Reason
from pytest_numgold.store.files import Overlay, Staging
from pytest_numgold.store.folder import Folder, Golden
from pytest_numgold.store.names import manifest_path
from pytest_numgold.values.walk import flatten_ignoring

KEY = "a.py::test"
# The reference, two values within its tolerance, and one beyond.
VALUES = {"ref": 1.5, "near": 1.5 + 2**-50, "other": 1.5 + 2**-49, "far": 2.5}


class OneGolden:
    def __init__(self, folder):
        self.staging, self.entry = Staging(folder), None
        self.environments = {}
        self.folder = Folder(Overlay(folder, self.staging), self.environments)

    def capture(self, value, machine, case=None, **options):
        layers = [make_options(**options)]
        value = np.float64(VALUES[value]) if isinstance(value, str) and value in VALUES else value
        return Capture(
            name="x",
            value=flatten_ignoring(value, ignored_keys(layers)),
            environment={"device": "cpu", "cpu": machine, "numpy.threads": 1},
            options=layers,
            varies=Reason.VARIES if options.get("bitwise") is False else None,
            case=case,
            given=value,
        )

    def record(self, action, value, machine, case=None, *, is_first=True, **options):
        run = stage(self.capture(value, machine, case, **options), self.staging, KEY)
        planner = Planner(
            self.folder, self.staging, manifest_path(KEY), Settings(action=Action[action])
        )
        plan = planner.plan(self.entry, [CaseRuns(runs=[run], is_first=is_first)])
        self.entry = plan.entry
        self.environments |= planner.known
        return plan

    def check(self, value, machine, case=None, *, mode="auto", action="CHECK", **options):
        capture = self.capture(value, machine, case, **options).read_like(self.entry)
        golden = Golden(self.entry.without(capture.ignore), self.folder, manifest_path(KEY), case)
        return check_stored(capture, golden, Settings(mode=mode, action=Action[action]))

    def opened(self, run):
        return Golden(run.entry, self.folder, manifest_path(KEY))

    def records(self):
        """Such as "a b*", where a star marks one that is outdated."""
        names = (
            self.environments[x.environment]["cpu"] + "*" * x.outdated for x in self.entry.records
        )
        return " ".join(sorted(names))


def on_two_machines(folder):
    """Machine a gave the reference, and b has bits near it."""
    golden = OneGolden(folder)
    golden.record("REGEN", "ref", "a")
    golden.record("ADD", "near", "b")
    return golden
