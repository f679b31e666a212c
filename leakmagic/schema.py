"""Dataclasses to JSON values and back, checked against their annotations.

A field that is private in Python has no underscore in JSON. One with a default may be absent.
"""

import dataclasses
from types import UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

T = TypeVar("T")
_LARGEST = 2**64
_JSON_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


def encode(value: Any) -> Any:
    """Return a dataclass, or one of its fields, as JSON values."""
    if dataclasses.is_dataclass(value):
        return {field.name.lstrip("_"): encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    return dict(value) if isinstance(value, dict) else value


def decode(cls: type[T], data: object) -> T:
    """Return an instance of `cls` from JSON values. Raises ValueError, naming the place in `data` that does not fit."""
    return cast(T, _decode(cls, data, ""))


def _decode(hint: Any, data: Any, place: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return None if data is None else _decode(arguments[0], data, place)
    if origin is Literal:
        _require(data in arguments, place, "one of " + ", ".join(arguments))
        return data
    if origin is tuple:
        _require(isinstance(data, list), place, "a list")
        return tuple(_decode(arguments[0], item, f"{place}[{index}]") for index, item in enumerate(data))
    if origin is dict:
        _require(isinstance(data, dict), place, "an object")
        return {key: _decode(arguments[1], item, f"{place}.{key}") for key, item in data.items()}
    if dataclasses.is_dataclass(hint):
        return _decode_fields(hint, data, place)
    _require(type(data) is hint or (hint is float and type(data) is int), place, _JSON_NAMES[hint])
    _require(hint is str or abs(data) < _LARGEST, place, "a number of ordinary size")
    return data


def _decode_fields(cls: Any, data: Any, place: str) -> Any:
    _require(isinstance(data, dict), place, "an object")
    values = {}
    for field in dataclasses.fields(cls):
        key = field.name.lstrip("_")
        if key in data:
            values[field.name] = _decode(field.type, data[key], f"{place}.{key}")
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{place}.{key} is missing".lstrip("."))
    return cls(**values)


def _require(condition: bool, place: str, expected: str) -> None:
    if not condition:
        raise ValueError(f"{place.lstrip('.')} should be {expected}")
