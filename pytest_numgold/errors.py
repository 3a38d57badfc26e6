"""Defines what can go wrong besides a mismatch, which is a plain AssertionError."""


class GoldenError(RuntimeError):
    """A golden can't be checked or recorded."""


class DamagedGoldenError(GoldenError):
    """A stored file isn't what was recorded."""

    _LAST_RESORT = "record it again with --regen-goldens"

    def __init__(self, file: object, problem: str, fix: str = "restore it from git") -> None:
        super().__init__(
            f"damaged golden: {file} {problem}\nTo fix it, {fix}, or {self._LAST_RESORT}."
        )
        self.file = file
        self.problem = problem
        self.fix = fix


class UnreadableManifestError(DamagedGoldenError):
    """A manifest can't be read. No recording replaces it, since it may hold other entries."""

    _LAST_RESORT = "delete it with all its entries, and then use --regen-goldens"


class CaseError(GoldenError):
    """One case of `golden(across=...)` keeps its golden from being recorded."""

    def __init__(self, case: str | None, text: str) -> None:
        super().__init__(text)
        self.case = case


class UsageError(Exception):
    """An argument or a setting is wrong."""


class GitError(Exception):
    """git is missing, or refused."""


class GoldenWarning(UserWarning):
    """A check runs, but promises less than it seems to."""


class BuildError(Exception):
    """A base couldn't be built."""
