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

# The parts of an image's file that Pillow passes over, by name, and the offset at which it ends.
Chunks = tuple[list[tuple[str, bytes]], int]


def read_tiff(path: Path, stack: ExitStack) -> Any:
    tifffile = library("tifffile")
    stack.enter_context(_logged_damage_raises())
    file = stack.enter_context(tifffile.TiffFile(path))
    pages = list(_with_subpages(file.pages, set()))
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


def _with_subpages(pages: Any, offsets: set[int]) -> Iterator[Any]:
    for page in () if pages is None else pages:
        if page.offset in offsets:
            raise ValueError("its chain of pages leads back to an earlier one")
        offsets.add(page.offset)
        page = page.aspage()
        yield page
        yield from _with_subpages(page.pages, offsets)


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
    if image.format not in _CHUNK_READERS:
        raise ValueError(f"it holds a {image.format} image, whose other parts can't be read")
    content = path.read_bytes()
    chunks, end = _CHUNK_READERS[image.format](content, image)
    if end > len(content):
        raise ValueError("it is cut short")
    return annotated(image, chunks=numbered(chunks), rest=content[end:])


def _jpeg_chunks(content: bytes, image: Any) -> Chunks:
    """Return the segments of applications, but for Exif, which is among the image's tags."""
    chunks = [(name, body) for name, body in image.applist if not body.startswith(b"Exif\0")]
    return chunks, content.rfind(b"\xff\xd9") + 2


def _gif_chunks(content: bytes, image: Any) -> Chunks:
    return [("screen", content[6:13])], content.rfind(b"\0;") + 2


def _bmp_chunks(content: bytes, image: Any) -> Chunks:
    size, _, start_of_pixels = struct.unpack_from("<3I", content, 2)
    return [("header", content[6:start_of_pixels])], size or len(content)


def _png_chunks(content: bytes, image: Any) -> Chunks:
    """Return the chunks that Pillow doesn't give, and test the checksums of all."""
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


def _webp_chunks(content: bytes, image: Any) -> Chunks:
    chunks = []
    end = 8 + int.from_bytes(content[4:8], "little")
    at = 12  # after RIFF, that size and WEBP
    while at < end:
        kind, size = struct.unpack_from("<4sI", content, at)
        if kind not in _WEBP_DECODED:
            chunks.append((kind.decode("latin-1"), content[at + 8 : at + 8 + size]))
        at += 8 + size + size % 2
    return chunks, end


_CHUNK_READERS = {
    "PNG": _png_chunks,
    "WEBP": _webp_chunks,
    "JPEG": _jpeg_chunks,
    "MPO": _jpeg_chunks,
    "GIF": _gif_chunks,
    "BMP": _bmp_chunks,
}
