"""Pillow's images."""

from typing import Any

import numpy as np

from pytest_numgold.values.converters.converter import Converter, Parts, subclass_of
from pytest_numgold.values.leaf import Exact


def _frame(image: Any) -> dict[str, Any]:
    pixels = np.asarray(image)
    parts = Parts(data=pixels, mode=Exact(image.mode))
    if image.mode in ("P", "PA"):
        colours = np.array(image.getpalette("RGBA") or [], np.uint8).reshape(-1, 4)
        parts |= {"data": Exact(pixels), "palette": Exact(colours)}
    if "transparency" in image.info:
        parts["transparency"] = Exact(image.info["transparency"])
    return parts


def _image(image: Any) -> Any:
    if getattr(image, "n_frames", 1) == 1:
        return _frame(image)
    frames, shown = [], image.tell()
    try:
        for number in range(image.n_frames):
            image.seek(number)
            frames.append(_frame(image))
    finally:
        image.seek(shown)
    return Parts(frames=frames)


def _is_unread(image: Any) -> bool:
    return getattr(image, "fp", None) is not None


CONVERTERS = (Converter(subclass_of("PIL.Image", "Image"), _image, is_lazy=_is_unread),)
