"""The result of a check: plain frozen values that pin nothing, and their JSON form."""

import dataclasses
import json
import math
import os
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

FORMAT = 1
Verdict = Literal["leak", "cycle", "bounded", "clean", "inconclusive"]
StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class CellLine:
    line: int
    code: str


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    code: str


@dataclass(frozen=True)
class Series:
    name: str
    unit: str
    """"bytes" or "count"."""
    executions: tuple[int, ...]
    """Counted from 1, warm-ups included."""
    values: tuple[int, ...]


@dataclass(frozen=True)
class Box:
    """An object in a referrer diagram."""

    kind: str
    """name, container, tensor, node, closure, object, or omitted."""
    title: str
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class Arrow:
    source: int
    target: int
    """Positions in `Graph.boxes`."""
    label: str
    grows: bool = False


@dataclass(frozen=True)
class Graph:
    boxes: tuple[Box, ...] = ()
    arrows: tuple[Arrow, ...] = ()

    def __post_init__(self) -> None:
        if not all(0 <= end < len(self.boxes) for arrow in self.arrows for end in (arrow.source, arrow.target)):
            raise ValueError("an arrow points at a box that is not in the graph")


@dataclass(frozen=True)
class ChainRow:
    """One reference on the way from the holder to the memory, for the text report."""

    reference: str
    description: str
    grows: bool = False


@dataclass(frozen=True)
class Finding:
    """One cause of growth."""

    kind: str
    summary: str
    path: str
    bytes_per_run: int
    """What several findings share is credited to one of them."""
    bytes_by_device: dict[str, int]
    advice: str
    cell_line: CellLine | None
    """None if it was not found."""
    source_line: SourceLine | None
    """None if it was not found, or if the cell's own line does the storing."""
    _chain: tuple[ChainRow, ...] = field(default=(), repr=False)
    _graph: Graph = field(default=Graph(), repr=False)
    _series: tuple[Series, ...] = field(default=(), repr=False)

    def export(self, path: StrPath) -> None:
        """Write this finding to a .svg, .png, .pdf, .dot, .html or .json file."""
        from leakmagic.render.files import export

        export(self, path)
