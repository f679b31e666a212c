"""Saves evidence as compressed JSON, and loads it again. A recording has names and sizes, and no values."""

import dataclasses
import enum
import json
import lzma
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, cast, get_args, get_origin, get_type_hints

import numpy as np

from leakmagic.detect.evidence import Evidence
from leakmagic.report import StrPath

VARIABLE = "LEAKMAGIC_RECORD"
"""If this environment variable names a file, the evidence is saved there with each report."""


def save(evidence: Evidence, path: StrPath) -> None:
    Path(path).write_bytes(lzma.compress(json.dumps(_encode(evidence), separators=(",", ":")).encode()))


def load(path: StrPath) -> Evidence:
    """Read a recording. A field that has been added to the evidence since gets its default."""
    return cast(Evidence, _decode(Evidence, json.loads(lzma.decompress(Path(path).read_bytes()))))


def _fields(cls: Any) -> list[str] | None:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return getattr(cls, "_fields", None)


def _encode(value: Any) -> Any:
    if names := _fields(type(value)):
        return {name: _encode(getattr(value, name)) for name in names}
    if isinstance(value, np.ndarray):
        return {"type": value.dtype.name, "shape": value.shape, "values": value.ravel().tolist()}
    if isinstance(value, Mapping):  # as pairs, since its keys need not be text
        return [[_encode(key), _encode(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return list(map(_encode, value))
    if isinstance(value, enum.Enum):
        return value.name
    return value.item() if isinstance(value, np.generic) else value


def _decode(hint: Any, data: Any) -> Any:
    arguments = get_args(hint)
    if data is None:
        return None
    if get_origin(hint) in (Union, UnionType):
        return _decode(next(option for option in arguments if option is not NoneType), data)
    if _fields(hint):
        return hint(
            **{name: _decode(field, data[name]) for name, field in get_type_hints(hint).items() if name in data}
        )
    if hint is np.ndarray:
        return np.array(data["values"], data["type"]).reshape(data["shape"])
    if get_origin(hint) in (Mapping, dict):
        return {_decode(arguments[0], key): _decode(arguments[1], item) for key, item in data}
    if isinstance(data, list):
        is_record = get_origin(hint) is tuple and ... not in arguments
        return tuple(map(_decode, arguments if is_record else arguments[:1] * len(data), data))
    return hint[data] if isinstance(hint, enum.EnumMeta) else data
