import os
import sys

import numpy as np
import pytest

from pytest_numgold.check.capture import Capture, stage
from pytest_numgold.store.manifest import Manifest
from pytest_numgold.store.writer import flush_files, locked_writers
from pytest_numgold.values.walk import flatten_ignoring


def test_each_file_is_on_disk_before_it_takes_its_place(tmp_path, monkeypatch):
    flushed, moved, fsync, replace = set(), {}, os.fsync, os.replace

    def flush(descriptor):
        flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def move(source, target):
        moved[target.rpartition(".")[2]] = os.stat(source).st_ino in flushed  # noqa: PTH116
        replace(source, target)

    with locked_writers([tmp_path]) as writers:
        writer, capture = (
            writers[tmp_path],
            Capture(name="x", value=flatten_ignoring(np.ones(99)), environment={}),
        )
        entry = stage(capture, writer.staging, "a.py::test").entry
        pending = writer.stage(Manifest("a.py::test", {"x": entry}), {})
        monkeypatch.setattr(os, "fsync", flush)
        monkeypatch.setattr(os, "replace", move)
        assert not writer.install({"a.py::test": pending})
    assert list(moved.items()) == [("npy", True), ("json", True)]


def test_on_macos_the_drive_is_asked_to_flush_even_if_it_may_refuse(tmp_path, monkeypatch):
    fcntl, asked = pytest.importorskip("fcntl"), []

    def refuse(descriptor, command):
        asked.append((os.fstat(descriptor).st_ino, command))
        raise OSError("not supported")

    (file := tmp_path / "file").touch()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", refuse)
        flush_files([str(file)])
    assert asked == [(file.stat().st_ino, 51)]
