"""This module reads TIFF with tifffile, and the other formats of images with Pillow."""

import enum
import logging
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pytest_numgold.values.converters.containers import annotated, numbered, require_size
from pytest_numgold.values.converters.converter import Parts
from pytest_numgold.values.files.packages import library

# These tags say where the pixels are and how they are packed, so the pixels stand for them.
_TIFF_LAYOUT = frozenset(
    """StripOffsets StripByteCounts RowsPerStrip TileOffsets TileByteCounts TileWidth TileLength
    Compression Predictor JPEGTables SubIFDs ImageWidth ImageLength""".split()  # noqa: SIM905
)
# The pixels and tags that Pillow gives hold these chunks. tIME is a time stamp.
_PNG_DECODED = frozenset(
    b"IHDR PLTE IDAT IEND tRNS tEXt zTXt eXIf iCCP acTL fcTL fdAT tIME".split()
)
_WEBP_DECODED = frozenset(b"VP8 ,VP8L,VP8X,ALPH,ANIM,ANMF,EXIF,ICCP,XMP ".split(b","))
_END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "GIF": b"\0;"}


def read_tiff(path: Path, stack: ExitStack) -> Any:
    tifffile = library("tifffile")
    stack.enter_context(_logged_damage_raises())
    file = stack.enter_context(tifffile.TiffFile(path))
    pages = list(_with_subpages(file.pages))
    if not pages:
        raise ValueError("it has no image")
    frames = [_pixels(page) for page in pages]
    tags = _changing_tags(pages)
    # A large stack of ImageJ's has a page only for its first frame, and the others follow that.
    if len(pages) == 1 and any(series.size > pages[0].size for series in file.series):
        require_size(file.series[0])
        frames = [file.series[0].asarray()]
    if len(frames) == 1:
        return Parts(data=frames[0], tags=tags[0])
    is_stack = len({(frame.shape, frame.dtype) for frame in frames}) == 1
    return Parts(data=np.stack(frames) if is_stack else dict(enumerate(frames)), tags=tags)


@contextmanager
def _logged_damage_raises() -> Iterator[None]:
    """Refuse a file of which tifffile passes over a part, which it only logs."""
    problems: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        problems.append(record.getMessage())
        return False

    logger = logging.getLogger("tifffile")
    level = logger.level
    logger.setLevel(logging.ERROR)
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
        logger.setLevel(level)
    if problems:
        raise ValueError(problems[0])


def _with_subpages(pages: Any) -> Iterator[Any]:
    for page in pages or ():
        page = page.aspage()
        yield page
        yield from _with_subpages(page.pages)


def _pixels(page: Any) -> Any:
    require_size(page)
    return page.asarray()


def _changing_tags(pages: list[Any]) -> dict[int, dict[str, Any]]:
    """Return the tags of each page that doesn't have the same ones as the page before it."""
    tags = {}
    previous = None
    for number, page in enumerate(pages):
        own = numbered((x.name, _plain(x.value)) for x in page.tags if x.name not in _TIFF_LAYOUT)
        if repr(own) != previous:
            tags[number] = own
        previous = repr(own)
    return tags


def _plain(tag: Any) -> Any:
    """Turn tifffile's enums and arrays into numbers and lists."""
    if isinstance(tag, enum.Enum):
        return tag.value
    if isinstance(tag, np.ndarray):
        return tag.tolist()
    if isinstance(tag, Mapping):
        return {name: _plain(item) for name, item in tag.items()}
    return list(map(_plain, tag)) if isinstance(tag, tuple | list) else tag


def read_image(path: Path, stack: ExitStack) -> Any:
    """Return the image, and the parts of its file that Pillow passes over."""
    image = stack.enter_context(library("PIL.Image", "pillow").open(path))
    if image.format == "TIFF":
        return read_tiff(path, stack)
    if not image.mode.startswith("I") and re.search(";16[BLN]", str(image.tile)):
        raise ValueError("Pillow drops the low byte of its 16-bit colours, so assert its array")
    content = path.read_bytes()
    if image.format == "PNG":
        chunks, end = _png_chunks(content)
    elif image.format == "WEBP":
        chunks, end = _webp_chunks(content)
    elif image.format in _END_MARKS:
        # JFIF and Exif are among the image's tags.
        segments = getattr(image, "applist", ())
        chunks = [x for x in segments if not x[1].startswith(b"Exif\0") and x[0] != "APP0"]
        chunks += [x for x in segments if x[0] == "APP0" and not x[1].startswith(b"JFIF\0")]
        end = content.rfind(_END_MARKS[image.format]) + 2
    else:
        chunks = []
        end = int.from_bytes(content[2:6], "little") if image.format == "BMP" else 0
    rest = content[end:] if end else b""
    return annotated(image, chunks=numbered(chunks), rest=rest)


def _png_chunks(content: bytes) -> tuple[list[tuple[str, bytes]], int]:
    """Return the chunks that Pillow doesn't give whole, and the end of the last."""
    chunks = []
    texts = set()
    at = 8  # after the signature
    kind = b""
    while kind != b"IEND":
        size = int.from_bytes(content[at : at + 4], "big")
        chunk, checksum = content[at + 4 : at + 8 + size], content[at + 8 + size : at + 12 + size]
        kind, body = chunk[:4], chunk[4:]
        if checksum != struct.pack(">I", zlib.crc32(chunk)):
            raise ValueError(f"it is cut short or damaged at byte {at:,}")
        keyword = body.partition(b"\0")[0] if kind in (b"tEXt", b"zTXt", b"iTXt") else None
        if keyword in texts:
            raise ValueError(f"it has several texts named {keyword!r}, and Pillow keeps only one")
        if keyword is not None:
            texts.add(keyword)
        elif kind not in _PNG_DECODED:
            chunks.append((kind.decode("latin-1"), body))
        at += 12 + size
    return chunks, at


def _webp_chunks(content: bytes) -> tuple[list[tuple[str, bytes]], int]:
    """Return the chunks that Pillow doesn't give, and the end of the last."""
    chunks = []
    end = 8 + int.from_bytes(content[4:8], "little")
    at = 12  # after RIFF, that size and WEBP
    while at < end:
        kind, size = struct.unpack_from("<4sI", content, at)
        if kind not in _WEBP_DECODED:
            chunks.append((kind.decode("latin-1"), content[at + 8 : at + 8 + size]))
        at += 8 + size + size % 2
    return chunks, end
