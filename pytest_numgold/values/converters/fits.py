"""This module converts the units, headers and tables of FITS."""

import re
import sys
from typing import Any

import numpy as np

from pytest_numgold.values.converters.containers import numbered, on_disk
from pytest_numgold.values.converters.converter import Along, Parts, Table, subclass_of

# These follow from the data, and a file and the object that it was written from differ in them.
_LAYOUT = re.compile(
    r"SIMPLE|BITPIX|NAXIS\d*|EXTEND|XTENSION|[PG]COUNT|BSCALE|BZERO|CHECKSUM|DATASUM|TFORM\d+"
)


def _file(units: Any) -> dict[str, Any]:
    return numbered((unit.name, unit) for unit in units)


def _unit(unit: Any) -> Parts:
    return Parts(data=unit.data, header=unit.header)


def _header(header: Any) -> dict[str, Any]:
    """Return the cards as they would be written, which shortens their floats."""
    values: dict[str, list[Any]] = {}
    comments: dict[str, list[str]] = {}
    for card in sys.modules["astropy.io.fits"].Header.fromstring(header.tostring()).cards:
        if card.is_blank or _LAYOUT.fullmatch(card.keyword):
            continue
        is_set = isinstance(card.value, str | int | float | complex)
        values.setdefault(card.keyword, []).append(card.value if is_set else None)
        comments.setdefault(card.keyword, []).append(card.comment)
    cards = {keyword: _alone(own) for keyword, own in values.items()}
    # A comment often gives the unit. Keywords are upper case, so none has this name.
    remarks = {keyword: _alone(own) for keyword, own in comments.items() if any(own)}
    return cards | {"card comments": remarks} if remarks else cards


def _alone(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items


def _table(rows: Any) -> Table:
    def column(name: str) -> Any:
        array = np.asarray(rows[name])
        # FITS pads its strings with spaces.
        return np.char.rstrip(array.astype(str), " ") if array.dtype.kind in "SU" else array

    return Table(data=Along({name: column(name) for name in rows.names}))


CONVERTERS = (
    on_disk(subclass_of("astropy.io.fits", "HDUList"), _file),
    on_disk(subclass_of("astropy.io.fits.hdu.base", "_BaseHDU"), _unit),
    on_disk(subclass_of("astropy.io.fits", "Header"), _header),
    on_disk(subclass_of("astropy.io.fits", "FITS_rec"), _table),
)
