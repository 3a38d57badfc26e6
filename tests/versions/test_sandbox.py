"""Run plain Python processes in the sandboxes of the working tree and of a checkout."""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from pytest_numgold.rerun.export import EarlyExport
from pytest_numgold.rerun.watchdog import Watchdog
from pytest_numgold.runtime.start import starting_now
from pytest_numgold.versions import checkout as checkouts
from pytest_numgold.versions import sandbox as sandboxes
from pytest_numgold.versions.checkout import Checkout
from pytest_numgold.versions.copies import Budget
from pytest_numgold.versions.project import OwnCode
from pytest_numgold.versions.site import numgold_journal
from support import FINDER

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links and a shell")

WRONG, UNPROVEN = "wrong code", "unproven"


class Run:
    """This stands for a run of pytest. What is written from its start on is its own result."""

    def __init__(self, top, outside, scratch):
        self.top, self.outside = top, outside
        self.owner = sandboxes.Sandboxes(
            top, scratch, goldens=top / "goldens", staging=None, run_id=None
        )

    def check_out(self):
        return Checkout(
            OwnCode(self.top, self.top), "HEAD", self.owner.scratch, self.owner.libraries
        )

    def start(self, code, checkout=None, is_base=False, **variables):
        """Return what the code prints, and its sandbox, which is still open."""
        variables = os.environ | variables
        sandbox = self.owner.open(
            Path(tempfile.mkdtemp(dir=self.owner.scratch)),
            checkout,
            is_base=is_base or checkout is not None,
            needed=[],
            variables=variables,
        )
        start = f"import os, shutil, subprocess, sys\nTOP = {str(self.top)!r}\n"
        start += f"OUT = {str(self.outside)!r}\nsh = lambda x: subprocess.run(x, shell=True)\n"
        done = subprocess.run(
            [sys.executable, "-c", start + code],
            cwd=sandbox.folder,
            env=sandbox.variables(variables),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), sandbox

    def rerun(self, *arguments, **options):
        """Return what the code prints, and the kind of any breach."""
        printed, sandbox = self.start(*arguments, **options)
        breach = sandbox.breach()
        self.owner.take_back(sandbox)
        return printed, breach and (WRONG if breach.is_wrong_code else UNPROVEN)


@pytest.fixture
def outside(tmp_path_factory):
    return tmp_path_factory.mktemp("outside").resolve()


@pytest.fixture
def begin(project, outside, tmp_path_factory, request):
    def begin():
        time.sleep(0.02)  # a file's time comes from a coarser clock
        start = starting_now()
        start.__enter__()
        request.addfinalizer(lambda: start.__exit__(None, None, None))
        time.sleep(0.02)
        return Run(project.root.resolve(), outside, tmp_path_factory.mktemp("scratch").resolve())

    return begin


@pytest.fixture
def repository(project):
    """Give a project whose working tree has changed `old` to `new` since the commit."""
    project.file(".gitignore", "ignored*\n").file("same.txt", "same")
    for word in ("old", "new"):
        project.file("src/model.py", f"VALUE = {word!r}").file("data.txt", word)
        project.file("tool", f"#!/bin/sh\necho {word}").root.joinpath("tool").chmod(0o755)
        if word == "old":
            project.commit()
    project.file("added.txt", "added").git("add", "added.txt")
    return project


def contents(folder):
    """Describe all that a rerun must leave as it was."""
    return {
        path: (
            path.lstat().st_mode,
            path.is_symlink() and path.readlink(),
            path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns),
        )
        for path in folder.rglob("*")
    }


@pytest.mark.parametrize(
    ("code", "printed", "breach"),
    [
        ("print(open('data.txt').read())", "old", None),
        ("print(open(os.environ['DATA'] + '/data.txt').read())", "old", None),
        ("subprocess.run(['tool'])", "old", None),
        ("sys.path.append(TOP + '/src'); import model; print(model.VALUE)", "old", None),
        ("print(open(TOP + '/same.txt').read())", "same", None),
        ("print(open(TOP + '/data.txt').read())", "new", UNPROVEN),
        ("print(open(TOP + '/added.txt').read())", "added", UNPROVEN),
        ("subprocess.run(['cat', TOP + '/data.txt'])", "new", UNPROVEN),
        ("os.system(f'cat {TOP}/data.txt')", "new", UNPROVEN),
        ("subprocess.run(['cat', 'data.txt'], cwd=TOP)", "new", UNPROVEN),
        ("subprocess.run([TOP + '/tool'])", "new", WRONG),
        ("subprocess.run([sys.executable, TOP + '/src/model.py'])", "", WRONG),
    ],
)
def test_a_base_has_its_own_files_or_knows_that_it_hasnt(repository, begin, code, printed, breach):
    run = begin()
    variables = {"DATA": str(run.top), "PATH": f"{run.top}{os.pathsep}{os.environ['PATH']}"}
    assert run.rerun(code, run.check_out(), **variables) == (printed, breach)


def test_a_console_script_of_an_editable_install(repository, begin, outside):
    """Only the subprocess imports the project, through the finder of its install."""
    (outside / "sitecustomize.py").write_text(FINDER.format(source=str(repository.root / "src")))
    script = f"import model; print(model.VALUE, model.__file__.startswith('{repository.root}'))"
    (outside / "script").write_text(script)
    run, code = begin(), "subprocess.run([sys.executable, OUT + '/script'])"
    assert run.rerun(code, run.check_out(), PYTHONPATH=str(outside)) == ("old False", None)
    assert run.rerun(code, PYTHONPATH=str(outside)) == ("new False", None)


def test_a_package_whose_folder_has_another_name(project, begin, outside):
    """An editable install's finder leads there, as with setuptools' `package-dir`."""
    project.file("code/__init__.py", "").file("code/m.py", "X = 'old'").file("code/gone.py", "")
    project.commit().file("code/m.py", "X = 'new'").root.joinpath("code/gone.py").unlink()
    (outside / "sitecustomize.py").write_text(f"""
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "pkg":
            return importlib.util.spec_from_file_location(name, "{project.root}/code/__init__.py")
sys.meta_path.append(Finder)
""")
    run, code = begin(), "from pkg import m, gone; print(m.X)"
    assert run.rerun(code, run.check_out(), PYTHONPATH=str(outside)) == ("old", None)


def test_the_links_of_a_strict_editable_install(repository, begin):
    (links := repository.root / "ignored-links").mkdir()
    (links / "model.py").symlink_to(repository.root / "src/model.py")
    run, code = begin(), "import model; print(model.VALUE)"
    checkout = run.check_out()
    assert run.rerun(code, checkout, PYTHONPATH=str(links)) == ("old", None)
    assert checkout.add_ignored_data(older_than=time.time())
    assert run.rerun(code, checkout, PYTHONPATH=str(links)) == ("old", None)


@pytest.mark.parametrize(("is_installed", "breach"), [(True, UNPROVEN), (False, None)])
@pytest.mark.parametrize(
    "how", ["'-I', '-c', '']", "'-c', ''], env=os.environ | {'PYTHONPATH': ''}"]
)
def test_a_python_that_escapes_the_redirection(repository, begin, how, is_installed, breach):
    run = begin()
    checkout = run.check_out()
    checkout.own.distributions = ["an install of the project"] * is_installed
    assert run.rerun(f"subprocess.run([sys.executable, {how})", checkout) == ("", breach)


@pytest.mark.parametrize("has_prefix", [False, True])
def test_variants_never_share_bytecode(repository, begin, outside, has_prefix):
    run, code = begin(), "sys.path.append('src'); import model; print(model.VALUE)"
    checkout = run.check_out()
    variables = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(outside) * has_prefix}
    for word in ("one", "two", "old"):
        variant = checkout.variant({} if word == "old" else {"src/model.py": f"VALUE = {word!r}"})
        assert run.rerun(code, variant, **variables) == (word, None)


def test_a_base_starts_with_bytecode_of_its_own_edited_modules(repository, begin):
    run = begin()
    with closing(Watchdog(run.owner.scratch)) as watchdog:
        early = EarlyExport(run.top, "HEAD", os.environ, watchdog)
        while not any(run.owner.scratch.rglob("model.pyc")):
            assert early._process.poll() is None or any(run.owner.scratch.rglob("model.pyc"))
            time.sleep(0.01)
        own = OwnCode(run.top, run.top)
        checkout = Checkout(own, "HEAD", run.owner.scratch, run.owner.libraries, early.wait())
        code = "sys.addaudithook(lambda x, y: x == 'compile' and 'model' in str(y[1]) and print(x))"
        code += "\nsys.path.append('src'); import model; print(model.VALUE)"
        assert run.rerun(code, checkout) == ("old", None)
        variant = checkout.variant({"src/model.py": "VALUE = 'one'"})
        assert run.rerun(code, variant) == ("compile\none", None)
        checkout.take(["src/model.py"])
        assert run.rerun(code, checkout) == ("compile\nnew", None)


def test_a_base_gets_ignored_data_but_no_code_and_no_results(repository, begin):
    for name in ("a.txt", "generated.py", "cached.txt", "venv/pyvenv.cfg", "clone/.git/HEAD"):
        repository.file(f"ignored/{name}", "theirs")
    repository.file("ignored/program", "#!/bin/sh").root.joinpath("ignored/program").chmod(0o755)
    run = begin()
    repository.file("ignored/written.txt", "theirs")
    checkout = run.check_out()
    run.rerun("sh('mkdir ignored; echo own > ignored/cached.txt')", checkout)
    assert checkout.add_ignored_data(older_than=checkouts.process_start().time)
    assert run.rerun("sh('find ignored | sort')", checkout)[0].split() == [
        "ignored",
        "ignored/a.txt",
        "ignored/clone",
    ]


def test_a_variable_leads_to_untracked_data_in_the_copy(repository, begin):
    repository.file("untracked/a.txt", "data")
    run, code = begin(), "sh('cat $DATA/a.txt; rm $DATA/a.txt')"
    assert run.rerun(code, run.check_out(), DATA=str(run.top / "untracked")) == ("data", None)
    assert (run.top / "untracked/a.txt").exists()


@pytest.mark.parametrize("link", [None, "ignored", "tracked"])
def test_no_program_of_a_base_changes_the_users_data(repository, begin, outside, link, monkeypatch):
    monkeypatch.setattr(checkouts, "_DATA_BUDGET", Budget(entries=100, size=10))
    store = outside if link else repository.root / "ignored"
    (store / "inner").mkdir(parents=True)
    for name, text in {"small": "1", "inner/gone": "1", "large": "1" * 99}.items():
        (store / name).write_text(text)
    if link:
        (repository.root / link).symlink_to(store)
        repository.commit()
    run, before = begin(), contents(store)
    checkout = run.check_out()
    checkout.add_ignored_data(older_than=time.time())
    script = f"cd {link or 'ignored'} && cat small && rm -r inner && echo 2 | tee small large new"
    assert run.rerun(f"sh({script!r})", checkout) == ("12", None)
    assert contents(store) == before


@pytest.mark.parametrize("has_git", [False, True])
def test_a_probe_finds_all_the_same_files_and_changes_none(
    project, begin, outside, has_git, monkeypatch
):
    monkeypatch.setattr(sandboxes, "_BUDGET", Budget(entries=0, size=0))
    (project.root / "link").symlink_to(outside)
    project.file("data/deep/a.txt", "a").file("out/deep/b.txt", "b").file("../near.txt", "near")
    if has_git:
        project.commit()
    run = begin()
    project.file("out/deep/result.txt", "own")
    (outside / "result.txt").write_text("own")
    before = contents(run.top), contents(outside)
    script = (
        "cat data/deep/a.txt ../near.txt out/deep/*.txt link/result.txt; "
        "echo | tee out/deep/result.txt out/deep/new.txt $RESULT; rm out/deep/b.txt"
    )
    for _ in range(2):
        printed, _ = run.rerun(f"sh({script!r})", RESULT=str(run.top / "link/result.txt"))
        assert printed == "anearbownown"
    assert (contents(run.top), contents(outside)) == before


def test_a_copy_links_what_is_large_and_is_used_again(project, begin, monkeypatch):
    monkeypatch.setattr(sandboxes, "_BUDGET", Budget(entries=8, size=200))
    project.file("small.txt", "x").file("large.txt", "x" * 999).file("venv/pyvenv.cfg", "")
    for number in range(9):
        project.file(f"many/{number}", "")
    run, inodes = begin(), set()
    for _ in range(2):
        _, sandbox = run.start("")
        links = {path.name for path in sandbox.folder.iterdir() if path.is_symlink()}
        assert links == {"large.txt", "venv", "many"}
        status = (sandbox.folder / "small.txt").stat()
        inodes.add((status.st_ino, status.st_ctime_ns))
        run.owner.take_back(sandbox)
    assert len(inodes) == 1


CHANGES = """
import pathlib, sqlite3, tempfile
os.chdir(OUT)
open("written", "w").write("other")
open("appended", "a").write("more")
open("to_target", "w").write("through a link")
os.remove("to_target")
os.chmod("target", 0o400)
os.truncate("cut", 1)
os.replace("moved", "replaced")
os.rename("folder", "renamed")
open("renamed/inner/file", "w").write("other")
shutil.rmtree("tree")
os.makedirs("new/deep")
sh("echo > new/deep/by_a_program")
os.symlink("cut", "new_link")
tempfile.mkstemp(dir=OUT)
sh(f"echo other > {OUT}/result")
subprocess.run([sys.executable, "-c", "open('by_a_child', 'w').write('other')"])
sqlite3.connect("database", isolation_level=None).execute("drop table t")
pathlib.Path(TOP, "same.txt").write_text("other")
"""


@pytest.mark.parametrize("ending", ["orderly", "by the watchdog"])
def test_what_python_changes_elsewhere_is_undone(repository, begin, outside, ending):
    names = "written appended target cut moved replaced by_a_child folder/inner/file tree/a/b"
    for name in names.split():
        (outside / name).parent.mkdir(parents=True, exist_ok=True)
        (outside / name).write_text(name)
    (outside / "to_target").symlink_to("target")
    with closing(sqlite3.connect(outside / "database")) as database:
        database.execute("create table t (x)")
    run = begin()
    (outside / "result").write_text("own")
    time.sleep(0.02)
    before = contents(outside), contents(run.top)
    _, sandbox = run.start(CHANGES)
    assert (outside / "written").read_text() == "other"
    if ending == "orderly":
        run.owner.take_back(sandbox)
        run.owner.close()
    else:
        watchdog = Watchdog(run.owner.scratch)
        arguments = run.owner.journal, run.owner.scratch.name
        watchdog.call_at_end(numgold_journal.__file__, "close", *arguments)
        watchdog.close()
    assert (contents(outside), contents(run.top)) == before
    assert not Path(run.owner.journal).exists()


def test_two_children_that_write_one_file_are_noticed(project, begin, outside):
    (outside / "file").write_text("own")
    run = begin()
    run.rerun("open(OUT + '/file', 'w').write('alone')")
    assert not run.owner.is_contested
    children = [run.start(f"open(OUT + '/file', 'w').write('{x}')")[1] for x in "ab"]
    run.owner.take_back(children[0])
    assert run.owner.is_contested and (outside / "file").read_text() == "b"
    run.owner.take_back(children[1])
    assert (outside / "file").read_text() == "own"


@pytest.mark.parametrize(
    ("file", "is_cache"),
    [
        (".cache/numpy/a", True),
        ("numpy_data/a", True),
        ("elsewhere/a", True),  # a variable names it
        (".cache/model/a", False),
        ("numpy/a", False),
    ],
)
def test_only_a_librarys_cache_is_shared(repository, begin, outside, monkeypatch, file, is_cache):
    monkeypatch.setenv("HOME", str(outside))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("NUMPY_CACHE_DIR", str(outside / "elsewhere"))
    run = begin()
    (path := outside / file).parent.mkdir(parents=True)
    path.write_text("own")
    code = f"print(open({str(path)!r}).read()); open({str(path)!r}, 'w').write('more')"
    assert run.rerun(code, run.check_out()) == ("own", None if is_cache else UNPROVEN)
    assert path.read_text() == ("more" if is_cache else "own")


def test_a_base_may_read_older_data_and_what_it_has_written_itself(repository, begin, outside):
    (outside / "data").write_text("data")
    run = begin()
    (outside / "result").write_text("own")
    code = "os.chdir(OUT); open('result', 'w').write(open('data').read()); sh('cat result')\n"
    assert run.rerun(code + "open('result')", run.check_out()) == ("data", None)


def test_another_python_gets_none_of_this_runs_results(repository, begin, outside):
    run = begin()
    repository.file("cached.npy", "own")
    (outside / "result").write_text("own")
    code = "print(os.path.exists('cached.npy'), open('data.txt').read())"
    assert run.rerun(code, is_base=True) == ("False new", None)
    assert run.rerun("open(OUT + '/result')", is_base=True) == ("", UNPROVEN)
