"""Implements `numgold verify` and `numgold show`."""

from argparse import Namespace
from collections.abc import Iterator

from pytest_numgold.cli.locate import defaults_in, locate
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.errors import GoldenError, UsageError
from pytest_numgold.report import words
from pytest_numgold.report.listing import manifest_lines
from pytest_numgold.store import survey
from pytest_numgold.store.files import Files
from pytest_numgold.store.folder import Folder


def verify(options: Namespace) -> int:
    """Check every file against its digest, and print each problem once."""
    problems: dict[str, None] = {}
    manifests = arrays = 0
    for folder, path, _ in _manifests(options.paths):
        manifests += 1
        try:
            manifest = folder.manifest_at(path)
        except GoldenError as error:
            problems[str(error)] = None
            continue
        if manifest:
            arrays += sum(len(entry.arrays) for entry in manifest.entries.values())
            for search in (survey.damage, survey.unusable_records):
                problems |= dict.fromkeys(map(str, search(folder, path, manifest)))
    for problem in problems:
        print(problem)
    verdict = words.count(len(problems), "problem") if problems else "all sound"
    print(f"{words.count(manifests, 'manifest')}, {words.count(arrays, 'array')}: {verdict}")
    return 1 if problems else 0


def show(options: Namespace) -> int:
    """Print the arrays, tolerances and records of each golden."""
    for folder, path, defaults in _manifests(options.paths):
        if manifest := folder.manifest_at(path):
            for problem in survey.damage(folder, path, manifest):
                raise problem
            print(*manifest_lines(manifest, folder, defaults, all_fields=options.verbose), sep="\n")
    return 0


def _manifests(arguments: list[str]) -> Iterator[tuple[Folder, str, Defaults]]:
    """Yield each manifest that the arguments name, with its folder and its project's defaults."""
    for argument in arguments or [""]:
        goldens, start = locate(argument)
        root = goldens.folder
        defaults = defaults_in(goldens)
        folder = Folder(Files(root))
        paths = list(survey.manifest_paths(root, start))
        if not paths:
            raise UsageError(f"found no goldens at {root / start}")
        yield from ((folder, path, defaults) for path in paths)
