"""Draws mutations of the code that measures, judges, compares and decides, and counts those killed.

    python benchmarks/mutants.py [--count N] [--seed S] [--only NUMBER ...]

Cosmic Ray makes the mutations. A place in the code is drawn first, and then one of its mutations,
so that operators with many replacements count no more than the others. Each runs in a copy of the
project, against the direct tests of its package. Type annotations aren't mutated.
"""

import argparse
import ast
import difflib
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from cosmic_ray.plugins import get_operator, operator_names

ROOT = Path(__file__).parent.parent
# These are the files to mutate, with their tests. The likeliest to fail come first.
TESTS = {
    "noise/verdict.py": "noise/test_verdict.py moves capture",
    "noise/*.py": "noise/test_measure.py calibration noise moves",
    "calibration/*.py": "calibration record",
    "moves/find.py": "moves",
    "moves/history.py": "moves",
    "moves/edits.py": "moves",
    "moves/verdicts.py": "noise/test_verdict.py moves",
    "edits/search.py": "edits moves",
    "check/decide.py": "check record",
    "check/stored.py": "check record calibration",
    "compare/arrays.py": "compare check noise/test_measure.py test_live.py",
    "compare/tolerance.py": "compare check noise/test_measure.py calibration",
    "compare/values.py": "compare check test_live.py values/test_text.py",
}
SECONDS = 300  # a mutant that takes longer hangs, which counts as killed


def annotation_spans(source):
    for node in ast.walk(ast.parse(source)):
        for name in ("annotation", "returns"):
            if found := getattr(node, name, None):
                yield (found.lineno, found.col_offset), (found.end_lineno, found.end_col_offset)


def places_in(file):
    """Return the mutations of each place, as an operator and the number of its occurrence."""
    source = file.read_text()
    spans, nodes, places = list(annotation_spans(source)), list(ast_nodes(get_ast(source))), {}
    for name in sorted(operator_names()):
        if (kind := get_operator(name)).arguments():
            continue
        positions = (place for node in nodes for place in kind().mutation_positions(node))
        for occurrence, (start, _) in enumerate(positions):
            if not any(first <= start < last for first, last in spans):
                places.setdefault(start, []).append((kind, occurrence))
    return [places[start] for start in sorted(places)]


def drawn(count, seed):
    files = {}
    for pattern, tests in TESTS.items():
        for file in sorted((ROOT / "pytest_numgold").glob(pattern)):
            files.setdefault(file, tests)
    generator = random.Random(seed)
    places = [(file, tests, own) for file, tests in files.items() for own in places_in(file)]
    for file, tests, own in generator.sample(places, count):
        kind, occurrence = generator.choice(own)
        yield file, tests, mutate_code(file.read_text(), kind(), occurrence)


def is_killed(copy, tests):
    command = [sys.executable, "-m", "pytest", "-xq", "-pnumgold", "-m", "not slow"]
    variables = {"PYTHONPATH": str(copy), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    try:
        done = subprocess.run(
            [*command, *(f"tests/{name}" for name in tests.split())],
            cwd=copy,
            env=os.environ | variables | {"PYTHONDONTWRITEBYTECODE": "1"},
            capture_output=True,
            timeout=SECONDS,
        )
    except subprocess.TimeoutExpired:
        return True
    return done.returncode != 0


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="*", help="the numbers of some mutants")
    options, killed = parser.parse_args(), []
    mutants = list(drawn(options.count, options.seed))
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "project")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
        folders = sorted({name for tests in TESTS.values() for name in tests.split()})
        assert not is_killed(copy, " ".join(folders)), "the tests fail without any mutation"
        for number, (file, tests, text) in enumerate(mutants):
            if options.only and number not in options.only:
                continue
            target = copy / file.relative_to(ROOT)
            source = target.read_text()
            target.write_text(text)
            killed.append(is_killed(copy, tests))
            target.write_text(source)
            if not killed[-1]:
                lines = difflib.unified_diff(source.split("\n"), text.split("\n"), n=0, lineterm="")
                print(f"{number} survived in {file.name}", *list(lines)[2:], sep="\n", flush=True)
    print(f"{sum(killed)} of {len(killed)} killed")


if __name__ == "__main__":
    main()
