"""What the features that rerun tests cost, on distilgpt2. Needs Linux.

    python benchmarks/models.py [against] [calibration] [sketch] [replay]

Times are wall-clock seconds, each the best of its rounds.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scoring import HERE, commit

ROUNDS = 3
TWO_TESTS = ("-k", "logits or gradients")


def pytest(folder, *flags, fails=False, **variables):
    """Returns the seconds that the run took, and what it printed."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "numgold", *flags]
    quiet = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HF_HUB_OFFLINE": "1"}
    began = time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env=os.environ | quiet | variables, capture_output=True, text=True
    )
    if done.returncode != fails:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - began, done.stdout


def race(title, runs):
    rounds = [[run() for run in runs.values()] for _ in range(ROUNDS)]
    seconds = [min(times) for times in zip(*rounds, strict=True)]
    print(f"\n{title}")
    for name, taken in zip(runs, seconds, strict=True):
        print(f"  {name:<28}{taken:>7.2f} s{taken / seconds[0]:>7.2f}x", flush=True)


def against(folder):
    def compare():
        seconds, output = pytest(folder, *TWO_TESTS, "--golden-against=HEAD")
        assert "2 bitwise against" in output, output
        return seconds

    pytest(folder, *TWO_TESTS, "--regen-goldens")
    commit(folder)
    runs = {"plain": lambda: pytest(folder, *TWO_TESTS)[0], "against a base": compare}
    race("two tests with --golden-against", runs)


def calibration(folder):
    def record(*flags):
        shutil.rmtree(folder / "goldens", ignore_errors=True)
        seconds, output = pytest(folder, *TWO_TESTS, "--regen-goldens", "--widths=1,8", *flags)
        assert "discarded" not in output, output
        return seconds

    runs = {"not calibrated": lambda: record("-ogolden_calibrate=false"), "default": record}
    race("recording two tests at widths 1 and 8", runs)


def sketch(folder):
    pytest(folder, "-k", "weights", "--regen-goldens")
    size = sum(x.stat().st_size for x in (folder / "goldens").rglob("*.*") if x.is_file())
    assert "1 bitwise" in pytest(folder, "-k", "weights")[1]
    flags = ("-k", "weights", "--golden-mode=tolerance")
    pytest(folder, *flags)
    assert "h.3.mlp.c_fc.weight" in pytest(folder, *flags, fails=True, CHANGE="0.01")[1]
    print(f"\nall weights as sketches: {size / 1e6:.2f} MB; 0.01 in one weight fails the tolerance")


def replay(folder):
    import torch
    from models_project import TOKENS, load
    from peak import memory, reset_peak_memory

    from pytest_numgold import assert_agrees, thread_width
    from pytest_numgold.divergence.instruments import Replaying

    model = load()

    def step(passes=1):
        for _ in range(passes):
            model.zero_grad()
            model(TOKENS, labels=TOKENS).loss.backward()

    def timed(run):
        began = time.perf_counter()
        run()
        return time.perf_counter() - began

    def outcome(run):
        torch.manual_seed(0)
        model.train()  # with dropout, so that the generator matters
        run()
        model.eval()
        return [x.grad.clone() for x in model.parameters()], torch.get_rng_state()

    watch = Replaying([1, 8], thorough=True)
    with thread_width(1):
        runs = {"plain": step, "replayed at widths 1 and 8": lambda: watch.run(step)}
        race("forward and backward", {k: lambda run=run: timed(run) for k, run in runs.items()})
        assert_agrees(*map(outcome, runs.values()), bitwise=True)
        print("  the gradients and the generator's state have the same bits in both")
        for passes in (1, 8):
            before = reset_peak_memory()
            seen = watch.run(lambda passes=passes: step(passes))
            print(f"  {seen.operators:,} operator calls: {memory('VmHWM') - before:.0f} MiB more")


if __name__ == "__main__":
    from models_project import load

    load()  # the timed runs find it in the cache
    parts = {part.__name__: part for part in (against, calibration, sketch, replay)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(HERE / "models_project.py", Path(scratch, "test_model.py"))
            Path(scratch, "pytest.ini").write_text("[pytest]\n")
            parts[name](Path(scratch))
