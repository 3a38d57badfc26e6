"""This module reads a goldens folder."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from pytest_numgold.compare.values import Reference
from pytest_numgold.environment.fields import Environment, Tf32, environment_id
from pytest_numgold.environment.matching import tf32_extent
from pytest_numgold.errors import DamagedGoldenError, GoldenError, UnreadableManifestError
from pytest_numgold.legacy import manifests
from pytest_numgold.store import jsontext, names
from pytest_numgold.store.arrays import Reader, leaf_of, to_numpy
from pytest_numgold.store.files import Files
from pytest_numgold.store.jsontext import FORMAT_VERSION
from pytest_numgold.store.manifest import Entry, Manifest, StoredArray
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Source

__tracebackhide__ = True


class Folder:
    """A folder gives the manifests, environments and arrays that lie in it."""

    def __init__(self, files: Files, environments: dict[str, Environment] | None = None) -> None:
        """Start with the `environments` that aren't written yet, or were already read."""
        self.files = files
        self._environments = {} if environments is None else environments

    def manifest_at(self, path: str) -> Manifest | None:
        """Return the manifest at a path, or None if there is no such file."""
        try:
            content = jsontext.read(self.files, path)
            return None if content is None else _decode(content, _Shown(self.files, path))
        except DamagedGoldenError as error:
            raise UnreadableManifestError(error.file, error.problem, error.fix) from None

    def manifest_of(self, key: str) -> Manifest | None:
        """Return the manifest of a test, or None if it has none."""
        path = names.manifest_path(key)
        manifest = self.manifest_at(path)
        if manifest and manifest.test != key:
            if not names.may_lie_at(manifest.test, path):
                raise UnreadableManifestError(
                    self.files.show(path), f"belongs to {manifest.test!r}"
                )
            manifest.test = key
        return manifest

    def environment(self, identifier: str) -> Environment | None:
        """Return an environment, or None if its file is missing, as after a merge."""
        if identifier not in self._environments:
            path = names.environment_path(identifier)
            if (content := jsontext.read(self.files, path)) is None:
                return None
            self._environments[identifier] = self._decoded_environment(identifier, path, content)
        return self._environments[identifier]

    def _decoded_environment(self, identifier: str, path: str, content: bytes) -> Environment:
        data = jsontext.load(content, _Shown(self.files, path))
        try:
            environment: Environment = msgspec.convert(data, Environment)
            if environment_id(environment) == identifier:
                return environment
        except msgspec.ValidationError:
            pass
        raise DamagedGoldenError(self.files.show(path), "doesn't fit the digest in its name")


class Golden(NamedTuple):
    """A golden is an entry that knows where its arrays lie."""

    entry: Entry
    folder: Folder
    path: str
    case: str | None = None  # whose tolerances apply
    at_hand: Mapping[str, bytes] = {}  # as in a `StagedCapture`
    tf32: Tf32 | None = None  # what computes in it, for the value that is compared

    def for_environment(self, environment: Environment) -> "Golden":
        """Return it with the tolerances that apply to a value from there."""
        return self._replace(tf32=tf32_extent(environment))

    @property
    def references(self) -> dict[str, Reference]:
        return {
            x.path: Reference(
                self._source_of(x),
                x.magnitude,
                x.has_outliers,
                x.measured(self.case, self.tf32),
                x.typical,
            )
            for x in self.entry.arrays
        }

    @property
    def sources(self) -> dict[str, Source]:
        return {x.path: self._source_of(x) for x in self.entry.arrays}

    def _source_of(self, array: StoredArray) -> Source:
        if array.digest in self.at_hand:
            return leaf_of(array, self.at_hand[array.digest])
        return Reader(self.folder.files, self.path, array)


class _Shown:
    """This is a path that is only worked out if a message needs it."""

    def __init__(self, files: Files, path: str) -> None:
        self.files = files
        self.path = path

    def __str__(self) -> str:
        return self.files.show(self.path)


class _Current(Manifest):
    """This is a manifest as a release wrote it, which decodes in one fast step."""

    written_by: Literal["pytest-numgold"]
    format_version: Literal[2, 3, 4]


_decode_current = msgspec.json.Decoder(_Current).decode


def _decode(content: bytes, shown: object) -> Manifest:
    with suppress(msgspec.MsgspecError, ValueError, RecursionError):
        current = _decode_current(content)
        return manifests.of_version(Manifest(current.test, current.entries), current.format_version)
    return _decode_any(jsontext.load(content, shown), shown)


def _decode_any(data: Any, shown: object) -> Manifest:
    """Decode slowly what is of format 1 or was rewritten by a tool, and name any damage."""
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        raise GoldenError(
            f"{shown} has format version {version}, newer than the version {FORMAT_VERSION} "
            "that this release reads. It is left as it is: upgrade pytest-numgold."
        )
    if version not in range(1, FORMAT_VERSION + 1) or data.get("written_by") != jsontext.GENERATOR:
        raise DamagedGoldenError(shown, "is not a manifest of pytest-numgold")
    try:
        # Not strict, since some tools write 3 as 3.0.
        if version == 1:
            return manifests.decode_1(data)
        return manifests.of_version(
            msgspec.convert(data, Manifest, strict=False), int(data["format_version"])
        )
    except msgspec.ValidationError as error:
        raise DamagedGoldenError(shown, f"doesn't fit the format ({error})") from None


def load_golden(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Return the reference values of the manifest at `path`, verified, as NumPy arrays.

    Each key is an assertion's name and the array's place in its value, such as `grads['w']`.
    Unnamed assertions are `#1`, `#2` and so on.
    """
    file = Path(path)
    folder = Folder(Files(file.parent))
    manifest = None if file.is_dir() else folder.manifest_at(file.name)
    if manifest is None:
        raise FileNotFoundError(f"{file} is not a file: give the path of a test's .json manifest")
    return {
        name + inner: to_numpy(source)
        for name, entry in manifest.entries.items()
        for inner, source in Golden(entry, folder, file.name).sources.items()
    }
