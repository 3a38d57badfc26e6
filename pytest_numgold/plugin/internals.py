"""Holds every use of pytest's private parts. The scenarios check each on pytest 8 and 9."""

import _imp
import ast
import copy
import linecache
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType
from typing import Any

import pytest
from _pytest._code.code import (
    ExceptionRepr,
    ReprEntry,
    ReprExceptionInfo,
    ReprFileLocation,
    ReprTraceback,
)
from _pytest.assertion import rewrite
from _pytest.config.findpaths import determine_setup
from _pytest.junitxml import xml_key
from _pytest.runner import runtestprotocol

from pytest_numgold.runtime.imports import Author, author_of

_Change = Callable[[ast.Module], None]


@contextmanager
def rewriting_tests(
    tag: str, *, before: _Change | None = None, after: _Change | None = None
) -> Iterator[None]:
    """Change the project's test modules, before or after pytest rewrites their assertions.

    Their bytecode is cached under `tag`, so that no plain run takes it.
    """
    private: Any = rewrite
    usual = private._read_pyc, private._write_pyc, private.rewrite_asserts
    read, write, rewrite_asserts = usual

    def tagged(source: object, cached: Path) -> Path:
        is_own = author_of(str(source)) is Author.PROJECT
        return cached.with_suffix(f".{tag}.pyc") if is_own else cached

    def read_tagged(source: Path, cached: Path, *rest: Any) -> Any:
        code = read(source, tagged(source, cached), *rest)
        if code:  # A child's copy has the working tree's bytecode, which names that file.
            _imp._fix_co_filename(code, str(source))  # type: ignore[attr-defined]
        return code

    def write_tagged(state: Any, code: CodeType, status: Any, cached: Path) -> Any:
        return write(state, code, status, tagged(code.co_filename, cached))

    def rewrite_changed(module: ast.Module, text: bytes, path: str, *rest: Any) -> None:
        is_own = author_of(path) is Author.PROJECT
        if is_own and before:
            before(module)
        rewrite_asserts(module, text, path, *rest)
        if is_own and after:
            after(module)

    private._read_pyc, private._write_pyc = read_tagged, write_tagged
    private.rewrite_asserts = rewrite_changed
    try:
        yield
    finally:
        private._read_pyc, private._write_pyc, private.rewrite_asserts = usual


def ini_value(config: pytest.Config, name: str) -> Any:
    """Return a setting as it was written, whatever its type."""
    try:
        return config.getini(name)
    except (TypeError, pytest.UsageError):
        # pytest 9 holds native TOML to one declared type.
        private: Any = config
        return private._inicfg[name].value


def setup_from(config: pytest.Config, more_paths: list[str]) -> tuple[Path, Path | None]:
    """Return the rootdir and the ini file that pytest finds, if it is given more paths."""
    given = config.known_args_namespace
    options: dict[str, Any] = {"override_ini": None} if pytest.version_tuple >= (9,) else {}
    rootdir, inifile, *_ = determine_setup(
        inifile=given.inifilename,
        args=[*given.file_or_dir, *more_paths],
        rootdir_cmd_arg=given.rootdir or None,
        invocation_dir=config.invocation_params.dir,
        **options,
    )
    return rootdir, inifile


def count_as_collected(config: pytest.Config, added: int) -> None:
    """Add twins to the count of tests that the terminal prints."""
    terminal: Any = config.pluginmanager.get_plugin("terminalreporter")
    if terminal and added:
        terminal._numcollected += added


def twin_of(item: pytest.Item) -> pytest.Item:
    """Return a second item for the same test, with fixtures and a class instance of its own."""
    original: Any = item
    if isinstance(item, pytest.Function):
        is_method = isinstance(item.parent, pytest.Class)
        twin = original.from_parent(
            item.parent,
            name=item.name,
            callspec=getattr(item, "callspec", None),
            fixtureinfo=original._fixtureinfo,
            originalname=item.originalname,
            **({} if is_method else {"callobj": item.obj}),
        )
        twin.keywords.update({mark.name: mark for mark in item.own_markers})
    else:
        twin = copy.copy(original)
        twin.stash = pytest.Stash()
        twin._report_sections = []
        if hasattr(twin, "dtest"):
            twin.dtest = copy.copy(twin.dtest)
            twin.dtest.globs = dict(twin.dtest.globs)
        if hasattr(twin, "_initrequest"):
            twin._initrequest()
    twin.stash._storage.update(original.stash._storage)
    twin.user_properties = list(item.user_properties)
    twin.extra_keyword_matches = set(item.extra_keyword_matches)
    twin.own_markers = list(item.own_markers)
    # Hypothesis takes two instances of one class for a mistake, unless the test is parametrized.
    uses_hypothesis = hasattr(getattr(item, "obj", None), "hypothesis")
    if uses_hypothesis and not item.get_closest_marker("parametrize"):
        for each in (item, twin):
            each.own_markers.append(pytest.mark.parametrize((), [()]).mark)
    return twin  # type: ignore[no-any-return]


def append_to_id(item: pytest.Item, suffix: str) -> None:
    """Add a suffix to a test's id. Its name stays, since unittest finds the method by that."""
    # Older releases of xdist put a group's name at the end of the id, and need it to stay there.
    head, name, tail = item.nodeid.rpartition(item.name)
    wanted = head + name + suffix + tail if name else item.nodeid + suffix
    private: Any = item
    if hasattr(item, "_id"):
        private._id = type(private._id).parse(wanted)
    else:
        private._nodeid = wanted
    if item.nodeid != wanted:
        raise pytest.UsageError(f"thread widths aren't supported on pytest {pytest.__version__}")
    path, line, domain = item.location
    private.location = path, line, domain + suffix


def parameter_ids(item: Any) -> list[str]:
    """Return the parts of a test's id, one for each time that it was parametrized."""
    return list(item.callspec._idlist)


def fixtures_used(item: Any) -> list[str]:
    """Return a test's fixtures, with those that it has asked for by `getfixturevalue`."""
    return list(getattr(getattr(item, "_request", None), "fixturenames", ()))


def fixture_definitions(item: Any) -> list[object]:
    """Return the definitions of the fixtures that a test has got so far."""
    return list(getattr(getattr(item, "_request", None), "_fixture_defs", {}).values())


def tear_down_fixtures(session: pytest.Session, but_for: pytest.Item | None = None) -> None:
    """Tear down all fixtures, except those that the test `but_for` shares."""
    session._setupstate.teardown_exact(but_for)


def run_unreported(item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
    """Run a test without showing its reports to other plugins."""
    return runtestprotocol(item, log=False, nextitem=nextitem)


class LastFailed:
    """Gives access to the ids that `--lf` reruns.

    pytest filters by them during collection, before any width has its id.
    """

    def __init__(self, config: pytest.Config) -> None:
        plugin: Any = config.pluginmanager.get_plugin("lfplugin")
        self._ids: dict[Any, bool] = plugin.lastfailed if plugin and config.option.lf else {}
        self._added: list[Any] = []

    def ids(self) -> list[str]:
        return [str(each) for each in self._ids]

    def add(self, ids: Iterable[str]) -> None:
        """Have `--lf` select these ids too, until `withdraw` is called."""
        for text in ids:
            parse = getattr(type(next(iter(self._ids))), "parse", str)
            key = parse(text)
            if key not in self._ids:
                self._ids[key] = True
                self._added.append(key)

    def withdraw(self) -> None:
        while self._added:
            self._ids.pop(self._added.pop(), None)


def basetemp(config: Any) -> Path:
    return Path(config._tmp_path_factory.getbasetemp())


def unconfigure(config: pytest.Config) -> None:
    config._ensure_unconfigure()


class Logged:
    """Keeps the reports of one test, to log them again once a later step has failed it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reports: dict[str | None, pytest.TestReport] = {}
        self._junit: Any = config.stash.get(xml_key, None)

    def add(self, report: pytest.TestReport) -> None:
        """Keep a report. This must happen before JUnit XML sees it."""
        self._reports[report.when] = report
        self._junit_case = self._junit and self._junit.node_reporter(report)

    def fail(self, errors: Sequence[tuple[str, tuple[str, int] | None, str | None]]) -> None:
        """Log the test again, as failed.

        Each error has its text, its line, and the start of a message that it replaces.
        """
        old = self._reports.get("call") or self._reports["setup"]
        new = copy.copy(old)
        new.outcome = "failed"
        new.when = "call"
        if not isinstance(old.longrepr, ExceptionRepr):
            new.longrepr = _failure_of(errors[0][0], old)
        for text, line, replaces in errors:
            _add_error(new, text, line, replaces)
        reports = [new]
        # An error in the teardown has a test case of its own there, which stays.
        if old.when == "call" and self._reports["teardown"].passed:
            self._withdraw(old)
            reports.append(self._reports["teardown"])
        for report in reports:
            self._config.hook.pytest_runtest_logreport(report=report)

    def _withdraw(self, call: pytest.TestReport) -> None:
        """Take the first report of a call out of the terminal's and JUnit XML's counts."""
        terminal: Any = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal:
            with suppress(KeyError, ValueError):  # another plugin has counted it otherwise
                terminal.stats[call.outcome].remove(call)
        if self._junit:
            self._junit.node_reporters_ordered.remove(self._junit_case)
            self._junit.stats["failure" if call.failed else call.outcome] -= 1


def _failure_of(message: str, report: pytest.TestReport) -> ExceptionRepr:
    """Return a failure that has no lines yet, but for what the report said before."""
    path, line, _ = report.location
    crash = ReprFileLocation(path, (line or 0) + 1, message)
    said = [ReprEntry(report.longreprtext.splitlines(), None, None, None, "value")]
    traceback = ReprTraceback(said if report.failed else [], None, "short")
    return ReprExceptionInfo(reprtraceback=traceback, reprcrash=crash)


def _add_error(report: Any, text: str, line: tuple[str, int] | None, replaces: str | None) -> None:
    """Add an error to a report's traceback, or put it in place of the message it `replaces`."""
    traceback = report.longrepr.reprtraceback
    crash = report.longrepr.reprcrash
    lines = [f"E   {each}" for each in text.splitlines()]
    if replaces and crash and replaces in crash.message and traceback.reprentries:
        last = traceback.reprentries[-1]
        last.lines = [each for each in last.lines if not each.startswith("E ")] + lines
        crash.message = text
        return
    place = line and ReprFileLocation(*line, f"in {report.location[2]}")
    # The cache goes by the name alone, so a relative one may hold another folder's file.
    code = line and linecache.getline(str(Path.cwd() / line[0]), line[1]).strip()
    source = [f"    {code}"] if code else []
    entry = ReprEntry(source + lines, None, None, place, "short")
    traceback.reprentries = [*traceback.reprentries, entry]


def add_short_option(group: pytest.OptionGroup, *names: str) -> None:
    """Add an option with a lower-case letter, which pytest otherwise keeps for itself."""
    group._addoption(*names)


def collect_again(collector: pytest.Collector) -> pytest.CollectReport:
    """Collect without the hook's wrappers, one of which is the caller."""
    from _pytest.runner import pytest_make_collect_report

    return pytest_make_collect_report(collector)
