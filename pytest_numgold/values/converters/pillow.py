"""This module converts Pillow's images, with their frames and tags."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Rational
from typing import Any

import numpy as np

from pytest_numgold.values.converters.converter import Converter, Parts, subclass_of
from pytest_numgold.values.leaf import Exact

# Pillow says there how the pixels were encoded. A text of the writer's may have such a name too.
_ENCODING = frozenset({"compression", "interlace", "progression", "progressive", "version"})
# These TIFF tags hold offsets and sizes in the file.
_TIFF_OFFSETS = frozenset({273, 279, 324, 325, 330, 34665, 34853})


def frames_of(image: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert each frame of an image, and leave it at the frame where it was."""
    if getattr(image, "n_frames", 1) == 1:
        return convert(image)
    frames = []
    shown = image.tell()
    try:
        for number in range(image.n_frames):
            image.seek(number)
            frames.append(convert(image))
    finally:
        image.seek(shown)
    return Parts(frames=frames)


def _frame(image: Any) -> dict[str, Any]:
    pixels = np.asarray(image)  # which also reads the tags that follow them
    parts = Parts(data=pixels, mode=Exact(image.mode))
    if image.mode in ("P", "PA"):
        colours = np.array(image.getpalette("RGBA") or [], np.uint8).reshape(-1, 4)
        parts |= {"data": Exact(pixels), "palette": Exact(colours)}
    if tags := _tags(image):
        parts["tags"] = Exact(_plain(tags))
    return parts


def _tags(image: Any) -> dict[Any, Any]:
    tags = {x: tag for x, tag in image.info.items() if x not in _ENCODING or isinstance(tag, str)}
    tiff_tags = getattr(image, "tag_v2", {})
    return tags | {x: tag for x, tag in tiff_tags.items() if x not in _TIFF_OFFSETS}


def _plain(tag: Any) -> Any:
    """Turn Pillow's own fractions and strings into plain ones."""
    if isinstance(tag, Rational) and not isinstance(tag, int):
        return [tag.numerator, tag.denominator]
    if isinstance(tag, Mapping):
        return {name: _plain(item) for name, item in tag.items()}
    if isinstance(tag, tuple | list):
        return list(map(_plain, tag))
    return str(tag) if isinstance(tag, str) else tag


def _is_unread(image: Any) -> bool:
    return getattr(image, "fp", None) is not None


CONVERTERS = (
    Converter(
        subclass_of("PIL.Image", "Image"), partial(frames_of, convert=_frame), is_lazy=_is_unread
    ),
)
