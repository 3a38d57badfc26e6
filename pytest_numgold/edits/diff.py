"""Find the edits between a commit and the working tree, and make variants with some of them."""

import filecmp
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from difflib import unified_diff
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from pytest_numgold.edits.source import Edit, Pieces, mixed, parse, pieces_of
from pytest_numgold.edits.statements import docstring_lines
from pytest_numgold.errors import GitError
from pytest_numgold.git import changed_files, git, untracked_files

_LARGEST_TEXT = 1 << 20  # a larger file is data, whose diff nobody reads
# Of the files that git doesn't track, only these are shown. Any other may hold a secret.
_SOURCE_CODE = re.compile(r"\.(pyi?|pyx|pxd|c|cc|cpp|cxx|h|hpp|cu|cuh|f|f\d\d|rs)$", re.IGNORECASE)
_LAYOUT = re.compile(r"""#.*|[\s,()'"\\]""")

# By its path, each file that differs from the base's: its text, the file to copy, or None if gone.
Variant = dict[str, str | Path | None]


class Rebuilt(NamedTuple):
    """This is how a base that had to be built differs from the working tree."""

    sources: tuple[str, ...]
    files: Variant  # those and what was built from them, as the working tree has them


NOT_REBUILT = Rebuilt((), {})


class Diff:
    """This holds the edits that lead from a commit to the working tree."""

    def __init__(
        self,
        top: Path,
        commit: str,
        base: Path,
        left_out: Sequence[Path],
        build: Rebuilt = NOT_REBUILT,
    ) -> None:
        """`base` is a checkout of the commit. Files under the folders `left_out` are no edits."""
        self.top = top
        self.commit = commit
        self._base = base
        self._build = build
        self._private = {file for file in untracked_files(top) if not _SOURCE_CODE.search(file)}
        self.edits = [self._compiled(build.sources)] if build.sources else []
        self._sources: dict[str, Pieces] = {}
        for file in changed_files(top, commit):
            old = base / file
            new = top / file
            if any(map(new.is_relative_to, left_out)) or file in build.files:
                continue
            if old.is_file() and new.is_file():
                if not filecmp.cmp(old, new, shallow=False):
                    self.edits += self._edits_in(file, old, new)
            elif old.is_file() or new.is_file():
                self.edits.append(self._whole_file(file))

    def _edits_in(self, file: str, old: Path, new: Path) -> list[Edit]:
        if file.endswith(".py"):
            with suppress(SyntaxError, ValueError, RecursionError):
                texts = (decode_source(path.read_bytes()) for path in (old, new))
                self._sources[file] = pieces = pieces_of(file, *texts)
                return [piece for piece in pieces if isinstance(piece, Edit)]
        return [self._whole_file(file)]

    def _whole_file(self, file: str) -> Edit:
        # A package is mentioned by its folder's name, and any other file by its own.
        path = Path(file)
        name = path.parent.name if path.name == "__init__.py" else path.stem
        names = frozenset(re.findall(r"\w+", name))
        old = self._lines(self._base, file)
        new = self._lines(self.top, file)
        return Edit(file=file, definition=None, old=old, new=new, line=1, names=names)

    def _compiled(self, sources: tuple[str, ...]) -> Edit:
        old = [line for file in sources for line in self._lines(self._base, file) or ()]
        new = [line for file in sources for line in self._lines(self.top, file) or ()]
        return Edit(file=sources[0], definition=None, old=old, new=new, line=1, sources=sources)

    def _lines(self, side: Path, file: str) -> list[str] | None:
        """Return None for a missing file, and no lines for a large, binary or private one."""
        path = side / file
        if not path.is_file():
            return None
        # A link that git tracks may lead to a file that it doesn't.
        if file in self._private or path.is_symlink() or path.stat().st_size > _LARGEST_TEXT:
            return []
        with suppress(UnicodeDecodeError):
            return path.read_text("utf-8").splitlines()
        return []

    def needs(self, edits: Collection[Edit]) -> list[Edit]:
        """Return the new definitions and modules that these edits use, directly or not.

        A new file of data isn't among them. A mix that lacks it fails, which the search notices.
        """
        found = list(edits)
        additions = [x for x in self.edits if x.old is None and x.file.endswith(".py")]
        for user in found:
            found += [x for x in additions if _uses(user, x) and x not in found]
        return found[len(edits) :]

    def related(self, edit: Edit, others: Iterable[Edit]) -> list[Edit]:
        """Return those that mention an edit or that it mentions, directly or not."""
        found = [edit]
        rest = [other for other in others if other is not edit]
        for known in found:
            found += [other for other in rest if other not in found and are_linked(known, other)]
        return found[1:]

    def variant(self, edits: Collection[Edit]) -> Variant | None:
        """Return the files of a mix, or None if it isn't valid Python."""
        applied = {*edits, *self.needs(edits)}
        # A definition goes only once its users have.
        while kept := [x for x in applied if x.new is None and self._is_still_used(x, applied)]:
            applied.difference_update(kept)
        files: Variant = {}
        for edit in applied:
            if edit.sources:
                files |= self._build.files
            elif edit.definition is None:
                files[edit.file] = None if edit.new is None else self.top / edit.file
            elif edit.file not in files:
                files[edit.file] = text = "\n".join([*mixed(self._sources[edit.file], applied), ""])
                try:
                    parse(text)
                except SyntaxError:
                    return None
        return files

    def _is_still_used(self, removal: Edit, applied: Collection[Edit]) -> bool:
        users = (x for x in self.edits if removal.names & x.old_words and x not in applied)
        return any(not all(hunk in applied for hunk in user.hunks) for user in users)

    def without_uncalled(self, functions: Iterable[tuple[str, int]]) -> list[Edit]:
        """Return the edits without the functions that aren't among these files and first lines."""
        called = {(Path(file).resolve(), line) for file, line in functions}
        return [
            edit
            for edit in self.edits
            if not (edit.is_function and edit.new) or (self.top / edit.file, edit.line) in called
        ]

    def commit_of(self, edit: Edit) -> str | None:
        """Return the short id and subject of an edit's commit, or None if it has none."""
        with suppress(GitError):
            span = ["--no-merges", f"{self.commit}..HEAD", "--", edit.file]
            commits = git(self.top, "log", "--format=%h %s", *span).splitlines()
            if edit.definition is None:
                is_dirty = git(self.top, "--no-optional-locks", "status", "-s", edit.file)
                return commits[0] if commits and not is_dirty else None

            def state_at(revision: str) -> list[int]:
                return _state(edit, git(self.top, "show", f"{revision}:{edit.file}"))

            now = _state(edit, decode_source((self.top / edit.file).read_bytes()))
            if commits and state_at("HEAD") == now:
                return next((x for x in commits if state_at(f"{x.split()[0]}^") != now), commits[0])
        return None


def _state(edit: Edit, text: str) -> list[int]:
    """Count each side of an edit in a file. Unlike `git blame`, this sees past a formatter."""
    code, *sides = (
        _LAYOUT.sub("", x) for x in (text, *map("\n".join, (edit.old or (), edit.new or ())))
    )
    if len(set(sides)) == 1:  # the edit is itself one of brackets or indentation
        code = text
        sides = ["\n".join(side or ()) for side in (edit.old, edit.new)]
    return [code.count(side) for side in sides if side]


def _uses(user: Edit, addition: Edit) -> bool:
    """Tell by its names whether an edit may use a new definition or module."""
    if addition.definition is None and not any("import" in word for word in user.new_words):
        return False
    return user.file.endswith(".py") and not addition.names.isdisjoint(user.new_words)


def are_linked(first: Edit, second: Edit) -> bool:
    first = first.whole or first
    second = second.whole or second
    return first is second or any(
        a.names & (b.old_words | b.new_words) for a, b in ((first, second), (second, first))
    )


def changed_lines(edit: Edit) -> tuple[int, int]:
    """Return the first and the last line that an edit has changed in the working tree."""
    first = edit.hunks[0]
    last = edit.hunks[-1]
    if edit.definition is None and edit.old and edit.new:
        old = set(edit.old)
        differing = [number for number, line in enumerate(edit.new, 1) if line not in old]
        return (differing[0], differing[-1]) if differing else (1, 1)
    return first.line, last.line + max(len(last.new or ()) - 1, 0)


def diff_lines(edit: Edit) -> Iterator[str]:
    """Yield the changed lines: those of code first, and then comments and docstrings."""
    lines = list(unified_diff(edit.old or (), edit.new or (), n=0, lineterm=""))[2:]
    lines = [line for line in lines if not line.startswith("@@") and line[1:].strip()]
    if edit.file.endswith(".py"):
        docstrings = docstring_lines(edit.whole or edit)
        lines.sort(key=lambda x: x[1:].strip() in docstrings or x[1:].lstrip().startswith("#"))
    indent = min((len(line[1:]) - len(line[1:].lstrip()) for line in lines), default=0)
    return (f"{line[0]} {line[1 + indent :]}" for line in lines)
