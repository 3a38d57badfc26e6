"""These converters are for pint's and astropy's quantities, and astropy's tables and times."""

from typing import Any

import numpy as np

from pytest_numgold.values.converters.converter import (
    Along,
    Attributes,
    Converter,
    Parts,
    Table,
    subclass_of,
)
from pytest_numgold.values.leaf import Exact
from pytest_numgold.values.libraries import is_instance


def _pint_unit(quantity: Any) -> str:
    """Spell a unit here, because a registry's settings change how pint itself writes one."""
    powers = sorted(quantity.unit_items())
    terms = [name if power == 1 else f"{name} ** {float(power):.12g}" for name, power in powers]
    return " * ".join(terms) or "dimensionless"


def _pint_quantity(quantity: Any) -> dict[str, Any]:
    return Parts(data=quantity.magnitude, unit=Exact(_pint_unit(quantity)))


def _astropy_quantity(quantity: Any) -> dict[str, Any]:
    return Parts(data=quantity.value, unit=Exact(quantity.unit.to_string()))


def _masked(array: Any) -> Any:
    return np.ma.masked_array(array.unmasked, array.mask)


def _column_data(column: Any) -> Any:
    if not is_instance(column, "astropy.table", "Column"):
        return column
    data = column.data
    return data if column.unit is None else Parts(data=data, unit=Exact(column.unit.to_string()))


def _meta(column: Any) -> dict[str, Any]:
    meta = dict(column.info.meta or {})
    if column.info.description:
        meta["description"] = column.info.description
    return meta


def _column(column: Any) -> dict[str, Any]:
    return Parts(
        name=Exact(column.name), data=_column_data(column), attrs=Attributes(_meta(column))
    )


def _table(table: Any) -> dict[str, Any]:
    data = {name: _column_data(table[name]) for name in table.colnames}
    metas = {f"column {name}": _meta(table[name]) for name in table.colnames}
    attrs = Attributes({**table.meta, **{name: meta for name, meta in metas.items() if meta}})
    return Table(columns=Exact(table.colnames), data=Along(data), attrs=attrs)


def _time(time: Any) -> Exact:
    kind = "duration" if is_instance(time, "astropy.time", "TimeDelta") else "instant"
    return Exact({"jd1": time.jd1, "jd2": time.jd2, "scale": time.scale, "kind": kind})


CONVERTERS = (
    Converter(subclass_of("pint.facets.plain", "PlainQuantity"), _pint_quantity, stacks=True),
    Converter(subclass_of("pint.facets.plain", "PlainUnit"), lambda unit: _pint_unit(1 * unit)),
    Converter(subclass_of("astropy.units", "Quantity"), _astropy_quantity, stacks=True),
    Converter(subclass_of("astropy.units", "UnitBase"), lambda unit: unit.to_string()),
    Converter(subclass_of("astropy.utils.masked", "Masked"), _masked),
    Converter(subclass_of("astropy.table", "Column"), _column),
    Converter(subclass_of("astropy.table", "Table"), _table),
    Converter(subclass_of("astropy.table", "Row"), lambda row: row.table[[row.index]]),
    Converter(subclass_of("astropy.time", "Time", "TimeDelta"), _time),
)
