"""This module names a golden's files. Whatever a key holds, its path stays inside the folder.

A key is a test's file from the root, then "::" and the rest of its node id.
"""

import re
from functools import lru_cache

ENVIRONMENTS = "_environments"

_LONGEST_NAME = 60  # which leaves room for a digest within the 260 characters of Windows
_PLAIN = re.compile(rf"[a-z0-9_][a-z0-9_-]{{0,{_LONGEST_NAME - 1}}}")
_RESERVED = re.compile(rf"(con|prn|aux|nul|com\d|lpt\d|{ENVIRONMENTS})", re.IGNORECASE)


@lru_cache(maxsize=1 << 16)
def manifest_path(key: str) -> str:
    """Return the path of a test's manifest inside the goldens folder."""
    file, _, test = key.partition("::")
    return f"{file_folder(file)}/{_safe(test)}.json"


def lies_under(key: str, start: str) -> bool:
    """Tell whether `start` is the test itself, or its function, class, file or a folder above."""
    marks = ("::", "[") if "::" in start else ("::", "/")
    return key == start or (key.startswith(start) and key[len(start) :].startswith(marks))


def may_lie_at(key: str, path: str) -> bool:
    """Tell whether a manifest has its test's name. Its folder may have moved with the file."""
    return manifest_path(key).rpartition("/")[2] == path.rpartition("/")[2]


@lru_cache(maxsize=1024)
def file_folder(file: str) -> str:
    """Return the folder that holds the goldens of one test file."""
    *folders, name = file.split("/")
    stem = name.removesuffix(".py")
    last = stem if stem != name and _is_plain(stem) else _hashed(name)
    return "/".join([*map(_safe, folders), last])


def directory_folder(directory: str) -> str:
    return "/".join(map(_safe, directory.split("/"))) if directory else ""


def array_path(manifest: str, digest: str) -> str:
    return f"{manifest.removesuffix('.json')}.{digest}.npy"


def environment_path(identifier: str) -> str:
    return f"{ENVIRONMENTS}/{identifier}.json"


def _is_plain(name: str) -> bool:
    return bool(_PLAIN.fullmatch(name)) and not _RESERVED.fullmatch(name)


def _safe(name: str) -> str:
    return name if _is_plain(name) else _hashed(name)


def _hashed(name: str) -> str:
    """Return a readable name that is unique even where case is ignored, and has a dot."""
    import xxhash

    slug = re.sub(r"[^A-Za-z0-9_]+", "-", name.removesuffix(".py"))[:_LONGEST_NAME].strip("-")
    if not slug or _RESERVED.fullmatch(slug):
        slug += "_"
    return f"{slug}.{xxhash.xxh3_64_hexdigest(name.encode(errors='surrogatepass'))[:12]}"
