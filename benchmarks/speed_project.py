"""The test file of speed.py's scratch project. It is also its plugin, to time past the call.

pytest-regtest compares after the test returns, and we commit when the session ends.
"""

import json
import os
import resource
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from peak import memory, reset_peak_memory

from pytest_numgold import assert_golden

JOB = json.loads(os.environ["SPEED_JOB"])
# Waiting for the processor would drown the cost of a small test.
now = time.process_time if JOB["tests"] else time.perf_counter
clock = {}


def disk_reads():
    """The MiB so far that weren't in the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock / 2048


def start():
    clock.update(memory=reset_peak_memory(), disk=disk_reads(), start=now())


def stop():
    result = {"seconds": now() - clock["start"], "mebibytes": memory("VmHWM") - clock["memory"]}
    result["from_disk"] = disk_reads() - clock["disk"]
    Path("result.json").write_text(json.dumps(result))


@pytest.hookimpl(optionalhook=True)
def pytest_numgold_environment():
    return {"machine": JOB["machine"]}


def pytest_runtest_logfinish(nodeid):
    if "test_one" in nodeid and not JOB["record"]:
        stop()


def pytest_unconfigure():
    if JOB["record"] or JOB["tests"]:
        stop()


def make_value():
    rng, kind = np.random.default_rng(0), JOB["kind"]
    if kind == "state":
        return {f"w{i}": torch.from_numpy(rng.random((128, 128), "f4")) for i in range(JOB["size"])}
    array = rng.random((JOB["size"] * 32 * (2 if kind == "bfloat16" else 1), 8192), "f4")
    if JOB["change"] == "noise":
        array[:, ::2] *= np.float32(1 + 2**-23)
    elif JOB["change"] == "one":
        array[-1, -1] += 1
    elif JOB["change"] == "all":
        array *= np.float32(1.01)
    if kind == "bfloat16":
        return torch.from_numpy(array).bfloat16()
    if kind == "channels-last":
        return torch.from_numpy(array).reshape(-1, 128, 128, 64).permute(0, 3, 1, 2)
    return {"numpy": array, "transposed": array.T, "torch": torch.from_numpy(array)}[kind]


def save(file, value):
    with file.open("wb") as opened:
        np.save(opened, value)
        opened.flush()
        os.fsync(opened.fileno())


def checker(request):
    tool, file = JOB["tool"], Path(f"{request.node.name}.npy")
    if tool == "numgold":
        return assert_golden
    if tool == "pytest-regtest":
        snapshot = request.getfixturevalue("snapshot")
        return lambda value: snapshot.check(value, rtol=1e-5, atol=1e-5)
    if tool == "pytest-regressions":
        regression = request.getfixturevalue("ndarrays_regression")
        return lambda value: regression.check({"value": value})
    if tool == "torch.testing" and JOB["record"]:
        return lambda value: torch.save(as_torch(value), file)
    if tool == "torch.testing":
        return lambda value: torch.testing.assert_close(as_torch(value), torch.load(file))
    if tool == "xxh3":
        return xxhash.xxh3_128_hexdigest
    if tool == "nothing":
        return id
    if JOB["record"]:
        return lambda value: save(file, value)
    options = {"rtol": 1e-5} if tool == "assert_allclose" else {}
    return lambda value: getattr(np.testing, tool)(value, np.load(file), **options)


def as_torch(value):
    return value if isinstance(value, dict) else torch.from_numpy(value)


if JOB["tests"]:
    SMALL = np.random.default_rng(0).random(100)

    @pytest.mark.parametrize("n", range(JOB["tests"] + 1))
    def test_many(n, request):
        if n == 1:
            start()
        checker(request)((SMALL + n) * (1 + 2**-50 * (JOB["change"] == "noise")))

else:
    VALUE = make_value()

    def test_warm_up(request):
        """Pays each tool's imports and other first-call costs."""
        checker(request)(np.ones(100, "f4") if JOB["kind"] != "bfloat16" else VALUE[0, :1] * 0)

    def test_one(request):
        check = checker(request)
        start()
        check(VALUE)
