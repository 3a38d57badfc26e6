"""Time and extra memory of golden checks, beside other tools. Needs Linux, and 12 GiB of disk.

    python benchmarks/speed.py [large] [layouts] [small] [state] [unused] [huge] [many] [probes]

Every measurement is a real pytest run. Tools take turns, and each figure is the best of its
rounds, since other work on a machine only ever adds time. Only `probes` calibrates what it records.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

ROUNDS = 5
PAIRS = 60
PEERS = ("pytest-regtest", "pytest-regressions", "torch.testing", "assert_allclose")
PLUGINS = {
    "numgold": (["-p", "numgold", "-ogolden_calibrate=false"], "--regen-goldens"),
    "pytest-regtest": (["-p", "regtest"], "--regtest-reset"),
    "pytest-regressions": (["-p", "regressions", "-p", "pytest_datadir.plugin"], "--regen-all"),
}
QUIET = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""}


class Project:
    """One tool's scratch project for one value."""

    def __init__(self, scratch, tool, kind="numpy", size=256, tests=0):
        self.tool, self.job = tool, {"tool": tool, "kind": kind, "size": size, "tests": tests}
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        shutil.copy(Path(__file__).with_name("speed_project.py"), self.folder / "test_speed.py")
        shutil.copy(Path(__file__).with_name("peak.py"), self.folder)
        (self.folder / "pytest.ini").write_text("[pytest]\npythonpath = .\n")
        self.run(record=True)

    def run(self, change=None, record=False, tolerant=False, machine="a", flags=()):
        plugins, record_flag = PLUGINS.get(self.tool, ([], "-q"))
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "test_speed", *plugins]
        command += [*flags, *[record_flag] * record]
        command += ["--golden-mode=tolerance"] * (tolerant and self.tool == "numgold")
        job = json.dumps(self.job | {"change": change, "record": record, "machine": machine})
        variables = os.environ | QUIET | {"SPEED_JOB": job}
        done = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        if done.returncode != (change in ("one", "all")):
            sys.exit(f"{self.tool} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
        return json.loads((self.folder / "result.json").read_text())

    def record_anew(self):
        shutil.rmtree(self.folder / "goldens", ignore_errors=True)
        (self.folder / "test_one.npy").unlink(missing_ok=True)
        return self.run(record=True)


def race(title, runs, rounds=ROUNDS):
    """Prints and returns each entrant's seconds."""
    results = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            if not results[name] or results[name][0]["seconds"] < 10 or rounds <= 3:
                results[name].append(run())
    seconds = {name: min(x["seconds"] for x in results[name]) for name in runs}
    print(f"\n{title}")
    for name, taken in seconds.items():
        peak, ratio = (
            max(x["mebibytes"] for x in results[name]),
            taken / next(iter(seconds.values())),
        )
        disk = min(x.get("from_disk", 0) for x in results[name])
        line = f"  {name:<26}{taken * 1e3:>10.1f} ms{ratio:>9.2f}x{peak:>8.0f} MiB"
        print(line + f", {disk:.0f} MiB read from disk" * (disk > 50), flush=True)
    return seconds


def each(projects, **options):
    return {name: lambda x=project: x.run(**options) for name, project in projects.items()}


def large(scratch):
    tools = {tool: Project(scratch, tool) for tool in ("numgold", *PEERS)}
    exact = {tool: Project(scratch, tool) for tool in ("assert_array_equal", "xxh3")}
    race("256 MiB, bitwise pass", each(tools | exact))
    race("256 MiB, tolerant pass", each(tools, change="noise", tolerant=True))
    del exact["xxh3"]
    race("256 MiB, failure in one element", each(tools | exact, change="one"))
    race("256 MiB, failure in every element", each(tools | exact, change="all"))
    recorders = {"numgold": tools["numgold"], "np.save and fsync": tools["assert_allclose"]}
    race("256 MiB, recording", {name: x.record_anew for name, x in recorders.items()})


def every_way(project):
    return {
        "bitwise pass": project.run,
        "same bits, unrecorded": lambda: project.run(machine="b"),
        "tolerant pass": lambda: project.run("noise", tolerant=True),
        "failure": lambda: project.run("all"),
        "recording": project.record_anew,
    }


def layouts(scratch):
    kinds = ("numpy", "torch", "bfloat16", "transposed", "channels-last")
    ways = {kind: every_way(Project(scratch, "numgold", kind)) for kind in kinds}
    race("256 MiB, bitwise pass by layout", {k: x["bitwise pass"] for k, x in ways.items()})
    for kind, runs in ways.items():
        race(f"256 MiB, {kind}", runs, rounds=3 if kind == "numpy" else 1)


def small(scratch, tests=3000):
    tools = ("nothing", "assert_allclose", "numgold", "pytest-regtest")
    projects = {tool: Project(scratch, tool, tests=tests) for tool in tools}
    runs = each(projects) | {"numgold, recording": projects["numgold"].record_anew}
    seconds = race(f"{tests} tests of 100 elements, in CPU time", runs, 8)
    costs = {name: (x - seconds["nothing"]) / tests * 1e6 for name, x in seconds.items()}
    for name, cost in list(costs.items())[1:]:
        print(f"  {name}: {cost:.0f} us a test, {cost / costs['assert_allclose']:.2f}x by hand")


def state(scratch, leaves=500, rounds=ROUNDS):
    tools = {tool: Project(scratch, tool, "state", leaves) for tool in ("numgold", "torch.testing")}
    runs = each(tools) | {"numgold, tolerant": lambda: tools["numgold"].run(tolerant=True)}
    race(f"a state dict of {leaves} tensors of 64 KiB", runs, rounds)


def unused(scratch):
    Path(scratch, "test_plain.py").write_text("def test_plain(): pass\n")

    others = [f"-pno:{x.name}" for x in entry_points(group="pytest11") if x.name != "numgold"]
    variables = os.environ | QUIET | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": ""}

    def run(*flags):
        began = time.perf_counter()
        command = [sys.executable, "-m", "pytest", "-q", "test_plain.py", *others, *flags]
        subprocess.run(command, cwd=scratch, env=variables, check=True, capture_output=True)
        return time.perf_counter() - began

    # The effect is smaller than the noise of one run, so take many pairs, in either order.
    added = [run() - run("-pno:numgold") for _ in range(PAIRS)]
    added += [-(run("-pno:numgold") - run()) for _ in range(PAIRS)]
    print(f"\nno golden: {statistics.median(added) * 1e3:.1f} ms added", flush=True)


def huge(scratch):
    for size in (256, 2560):
        race(f"{size} MiB", every_way(Project(scratch, "numgold", size=size)), rounds=2)


def command(folder, *arguments):
    """The CPU time and the memory of `numgold`, once it has loaded."""
    source = f"""if True:
        import contextlib, io, json, time, peak, pytest_numgold.cli as cli
        before, began = peak.reset_peak_memory(), time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            assert cli.main({arguments!r}) == 0
        seconds, mebibytes = time.process_time() - began, peak.memory("VmHWM") - before
        print(json.dumps(dict(seconds=seconds, mebibytes=mebibytes)))"""
    return json.loads(subprocess.check_output([sys.executable, "-c", source], cwd=folder))


def many(scratch):
    for tests in (2000, 20_000):
        project = Project(scratch, "numgold", tests=tests)
        shutil.copytree(project.folder / "goldens", project.folder / "old")
        runs = {
            "empty tests": Project(scratch, "nothing", tests=tests).run,
            "record": project.record_anew,
            "check": project.run,
            "check with a report": partial(project.run, flags=["--golden-report=r.html"]),
            "verify": partial(command, project.folder, "verify"),
            "record again, all moved": partial(project.run, "noise", record=True),
            "diff, all moved": partial(command, project.folder, "diff", "./old", "./goldens"),
        }
        race(f"{tests} tests, in CPU time", runs, rounds=1)
    for leaves in (500, 5000):
        state(scratch, leaves, 2)


SMALL_GOLDENS = """import numpy as np, pytest
from pytest_numgold import assert_golden

X = np.random.default_rng(0).random(100)

@pytest.mark.parametrize("n", range({}))
def test(n):
    assert_golden((X + n) / 3)
"""


def probes(scratch):
    def run(*flags, is_first=True):
        if is_first:
            shutil.rmtree(Path(scratch, "goldens"), ignore_errors=True)
        command = [sys.executable, "-m", "pytest", "-pnumgold", "--regen-goldens", *flags]
        began = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=scratch, env=os.environ | QUIET, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return {"seconds": time.perf_counter() - began, "mebibytes": usage.ru_maxrss / 1024}

    for tests, rounds in ((2000, 3), (20_000, 1)):
        Path(scratch, "test_small.py").write_text(SMALL_GOLDENS.format(tests))
        runs = {
            "not calibrated": partial(run, "-ogolden_calibrate=false"),
            "default": run,
            "again, nothing changed": partial(run, is_first=False),
        }
        race(f"recording {tests} small goldens, in wall-clock time", runs, rounds)


if __name__ == "__main__":
    every_part = (large, layouts, small, state, unused, huge, many, probes)
    parts = {part.__name__: part for part in every_part}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder)
