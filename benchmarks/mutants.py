"""Draws mutations of the code that measures, judges, compares and decides, and counts those killed.

    python benchmarks/mutants.py [--count N] [--seed S] [--only NUMBER ...]

Cosmic Ray makes the mutations. A place in the code is drawn first, and then one of its mutations,
so that operators with many replacements count no more than the others. Type annotations aren't
mutated. Each mutant runs in a copy of the project, against the tests of `TESTS` that execute
its line and aren't slow. Needs Linux.
"""

import argparse
import ast
import difflib
import importlib
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from cosmic_ray.plugins import get_operator, operator_names
from coverage import CoverageData

ROOT = Path(__file__).parent.parent
FILES = """
    noise/*.py calibration/*.py moves/find.py moves/history.py moves/edits.py moves/verdicts.py
    edits/search.py check/decide.py check/stored.py compare/arrays.py compare/tolerance.py
    compare/values.py
"""
TESTS = """
    noise calibration moves edits check compare record test_live.py values/test_text.py
    values/test_results.py scenarios/check scenarios/record
"""
# Each run of the tests is forked from this process, which has imported these once.
LIBRARIES = ("hypothesis", "pandas", "scipy.sparse", "torch", "xarray")
SECONDS = 180  # a file of tests that takes longer hangs, which counts as killed


def annotation_spans(source):
    for node in ast.walk(ast.parse(source)):
        for name in ("annotation", "returns"):
            if found := getattr(node, name, None):
                yield (found.lineno, found.col_offset), (found.end_lineno, found.end_col_offset)


def places_in(file):
    """Return the line and the mutations of each place. One is an operator and an occurrence."""
    source = file.read_text()
    spans, nodes, places = list(annotation_spans(source)), list(ast_nodes(get_ast(source))), {}
    for name in sorted(operator_names()):
        if (kind := get_operator(name)).arguments():
            continue
        positions = (place for node in nodes for place in kind().mutation_positions(node))
        for occurrence, (start, _) in enumerate(positions):
            if not any(first <= start < last for first, last in spans):
                places.setdefault(start, []).append((kind, occurrence))
    return [(start[0], places[start]) for start in sorted(places)]


def drawn(count, seed):
    files = [x for pattern in FILES.split() for x in sorted(ROOT.glob(f"pytest_numgold/{pattern}"))]
    generator = random.Random(seed)
    places = [(file, *place) for file in files for place in places_in(file)]
    for file, line, own in generator.sample(places, count):
        kind, occurrence = generator.choice(own)
        yield file.relative_to(ROOT), line, mutate_code(file.read_text(), kind(), occurrence)


def measure_coverage():
    """Run the tests as they are, and return which of them execute each line."""
    command = [sys.executable, "-m", "pytest", "-q", "-pnumgold", "-pxdist", "-ppytest_cov", "-n2"]
    options = ["--cov=pytest_numgold", "--cov-context=test", "--cov-report=", "-m", "not slow"]
    folders = [f"tests/{name}" for name in TESTS.split()]
    subprocess.run([*command, *options, "--tb=short", *folders], check=True)
    coverage = CoverageData()
    coverage.read()
    return coverage


def tests_of(coverage, file, line):
    """Return the tests of a line. Those of a constant are the tests of its whole file."""
    by_line = coverage.contexts_by_lineno(str(file.resolve()))
    contexts = {x for x in by_line.get(line, ()) if x} or set().union(*by_line.values()) - {""}
    return {context.rpartition("|")[0] for context in contexts}


class Selection:
    def __init__(self, tests):
        self.tests = tests

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.nodeid in self.tests]


def run_tests(file, tests):
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    code = pytest.main(["-xq", "--tb=no", "-pnumgold", file], plugins=[Selection(tests)])
    os._exit(code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED))


def is_killed(mutated, tests):
    """Try the files of its own package first, and the scenarios last."""
    files = sorted({test.partition("::")[0] for test in tests})
    for file in sorted(files, key=lambda x: (mutated.parent.name not in x, "scenarios" in x)):
        process = multiprocessing.get_context("fork").Process(target=run_tests, args=(file, tests))
        process.start()
        process.join(SECONDS)
        if process.exitcode != 0:
            process.kill()
            return True
    return False


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options, killed = parser.parse_args(), []
    mutants = list(drawn(options.count, options.seed))
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "project")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
        os.chdir(copy)
        sys.path.insert(0, str(copy))
        os.environ.update(PYTHONPATH=str(copy), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        coverage = measure_coverage()
        for name in LIBRARIES:
            importlib.import_module(name)
        for file, line, text in mutants:
            source = file.read_text()
            replace_text(file, text)
            killed.append(is_killed(file, tests_of(coverage, file, line)))
            replace_text(file, source)
            if not killed[-1]:
                lines = difflib.unified_diff(source.split("\n"), text.split("\n"), n=0, lineterm="")
                print(f"survived in {file}", *list(lines)[2:], sep="\n", flush=True)
    print(f"{sum(killed)} of {len(killed)} killed")


def replace_text(file, text):
    file.write_text(text)
    for compiled in file.parent.glob(f"__pycache__/{file.stem}.*"):
        compiled.unlink()


if __name__ == "__main__":
    main()
