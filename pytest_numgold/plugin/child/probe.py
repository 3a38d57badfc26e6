"""Inside a probe process: run the tests of the job, log what they staged, and report nothing."""

import faulthandler
import os
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

import msgspec
import pytest

from pytest_numgold.calibration.probes import DIRECTED
from pytest_numgold.plugin import internals
from pytest_numgold.plugin.child.probing import Event, Job
from pytest_numgold.plugin.keys import key_of
from pytest_numgold.plugin.outcome import ATTRIBUTE
from pytest_numgold.report import words
from pytest_numgold.runtime.rounding import rounding

# The probe gets the user's own arguments, since a conftest may need them. These would make it
# distribute tests, wait for input, skip tests or overwrite the real run's files.
_SILENCED: dict[str, object] = {
    "basetemp": None,
    "cacheclear": False,
    "dist": "no",
    "distload": False,
    "keyword": "",
    "deselect": None,
    "lf": False,
    "log_file": os.devnull,
    "maxfail": 0,
    "numprocesses": 0,
    "report_log": None,
    "stepwise": False,
    "trace": False,
    "tx": [],
    "usepdb": False,
}


def silence_options(config: pytest.Config) -> None:
    for name, value in _SILENCED.items():
        if hasattr(config.option, name):
            setattr(config.option, name, value)


def read_job(file: str) -> Job:
    return msgspec.json.decode(Path(file).read_bytes(), type=Job)


class Probe:
    def __init__(self, job: Job) -> None:
        self.job, self.root = job, Path(job.root)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        by_key = {key_of(item, self.root): item for item in session.items}
        chosen = [(key, item) for key, item in by_key.items() if key in self.job.time_limits]
        with Path(self.job.log).open("ab", buffering=0) as log:
            for index, (key, item) in enumerate(chosen, 1):
                self._probe(key, item, chosen[index][1] if index < len(chosen) else None, log)
        # At once, before other plugins write their reports and caches.
        os._exit(0)

    def _probe(
        self, key: str, item: pytest.Item, nextitem: pytest.Item | None, log: BinaryIO
    ) -> None:
        log.write(msgspec.json.encode(Event(key)) + b"\n")
        # This watchdog needs no interpreter lock, so it also ends a hang inside a library.
        faulthandler.dump_traceback_later(self.job.time_limits[key], exit=True, file=2)
        with rounding(self.job.kind) if self.job.kind in DIRECTED else nullcontext():
            reports = internals.run_unreported(item, nextitem)
        outcome = getattr(reports[-1], ATTRIBUTE)
        if outcome.passed:
            event = Event(key, outcome.observations)
        else:
            crashes = (getattr(report.longrepr, "reprcrash", None) for report in reports)
            message = next((crash.message for crash in crashes if crash), "it didn't pass")
            event = Event(key, problem=words.clipped(ascii(message.partition("\n")[0])[1:-1], 100))
        log.write(msgspec.json.encode(event) + b"\n")
