"""These converters are for enums, exact numbers and objects that are records of fields."""

import enum
from decimal import Decimal
from typing import Any

from pytest_numgold.values.converters.converter import Converter, having, subclass_of


def _member(member: enum.Enum) -> str:
    # Python's versions name combinations of flags differently.
    if isinstance(member, enum.Flag):
        return f"{type(member).__name__}({member.value})"
    return f"{type(member).__name__}.{member.name}"


def _fraction(value: Any) -> str:
    # Through Decimal, because str refuses an integer of thousands of digits.
    return f"Fraction({Decimal(int(value.numerator))}, {Decimal(int(value.denominator))})"


def _attrs_fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in value.__attrs_attrs__}


def _struct_fields(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value.__struct_fields__}


def _model_fields(model: Any) -> dict[str, Any]:
    """Return the fields as they are, where `model_dump` would serialise them."""
    return dict(iter(model))


CONVERTERS = (
    Converter(subclass_of("enum", "Enum"), _member),
    Converter(subclass_of("decimal", "Decimal"), lambda value: f"Decimal('{value}')"),
    Converter(subclass_of("fractions", "Fraction"), _fraction),
    Converter(subclass_of("numpy", "dtype"), lambda dtype: f"dtype({dtype})"),
    # Its other properties hold addresses.
    Converter(subclass_of("numpy.random", "BitGenerator"), lambda x: x.state),
    Converter(subclass_of("types", "SimpleNamespace"), vars, is_record=True),
    Converter(subclass_of("argparse", "Namespace"), vars, is_record=True),
    Converter(having("__attrs_attrs__"), _attrs_fields, is_record=True),
    Converter(subclass_of("msgspec", "Struct"), _struct_fields, is_record=True),
    Converter(subclass_of("pydantic.main", "BaseModel"), _model_fields, is_record=True),
    Converter(subclass_of("pydantic.v1.main", "BaseModel"), _model_fields, is_record=True),
)
