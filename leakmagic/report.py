"""The result of a check: plain frozen values that pin nothing."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from leakmagic.schema import decode, encode

FORMAT = 1
Verdict = Literal["leak", "cycle", "bounded", "clean", "inconclusive"]
RunUnit = Literal["execution", "iteration", "step", "second"]
Role = Literal["parameters", "gradients", "optimizer", "activations", "temporary", "other"]
StrPath = str | os.PathLike[str]
THIS_CELL = "this cell"


class Renderer(Protocol):
    """How a report shows itself. Rendering depends on these values, so the package hands it in."""

    def text(self, report: "Report") -> str: ...

    def html(self, report: "Report") -> str: ...

    def export(self, subject: "Report | Finding", path: StrPath) -> None: ...


_renderer: Renderer


def use_renderer(renderer: Renderer) -> None:
    global _renderer
    _renderer = renderer


@dataclass(frozen=True)
class CellLine:
    """A line of the cell or of the step."""

    line: int
    code: str


@dataclass(frozen=True)
class SourceLine:
    """A line of any code."""

    file: str
    line: int
    code: str


@dataclass(frozen=True)
class NativeFrame:
    """A function in C, C++ or Rust, and the file that it is in."""

    function: str
    library: str


@dataclass(frozen=True)
class Series:
    """A line of a chart."""

    name: str
    group: Literal["bytes", "objects", "resources", "watch"]
    executions: tuple[int, ...]
    """Counted from 1, warm-ups included."""
    values: tuple[float, ...]

    def __post_init__(self) -> None:
        if not self.values or len(self.values) != len(self.executions):
            raise ValueError("a series needs one value for each execution")


@dataclass(frozen=True)
class TypeChange:
    """A row of the diff by type."""

    name: str
    count_per_run: float
    bytes_per_run: float


@dataclass(frozen=True)
class Box:
    """An object in a referrer diagram."""

    kind: Literal["name", "container", "tensor", "node", "closure", "object", "native", "repeat", "line", "operator"]
    title: str
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class Arrow:
    """A reference in a referrer diagram."""

    source: int
    target: int
    """Like `source`, a position in `Graph.boxes`."""
    label: str
    grows: bool = False


@dataclass(frozen=True)
class Fold:
    """What a box that stands for many opens into."""

    box: int
    """Its position in `Graph.boxes`."""
    alone: Box
    """That box, when it stands only for itself."""
    boxes: tuple[Box, ...]
    arrows: tuple[Arrow, ...]
    """Their positions count on from the graph's own boxes."""
    omitted: int
    """Objects that no box stands for, once it is open."""


@dataclass(frozen=True)
class Graph:
    """A referrer diagram."""

    boxes: tuple[Box, ...] = ()
    """The most telling first, so that any prefix makes a diagram."""
    arrows: tuple[Arrow, ...] = ()
    essential: int = 0
    """How many boxes it takes to show the path, or the ring."""
    telling: int = 0
    """How many it takes to show all that weighs much."""
    omitted: int = 0
    """Retained objects that no box stands for."""
    is_ring: bool = False
    folds: tuple[Fold, ...] = ()

    def __post_init__(self) -> None:
        for arrows, more in ((self.arrows, 0), *((fold.arrows, len(fold.boxes)) for fold in self.folds)):
            if not all(0 <= end < len(self.boxes) + more for arrow in arrows for end in (arrow.source, arrow.target)):
                raise ValueError("an arrow points at a box that is not in the graph")
        if not all(0 <= fold.box < len(self.boxes) for fold in self.folds):
            raise ValueError("a fold is of a box that is not in the graph")


@dataclass(frozen=True)
class ChainRow:
    """One reference on the way from the holder to the memory, for the text report."""

    reference: str
    description: str
    grows: bool = False


@dataclass(frozen=True)
class WatchLine:
    """What one line did to a watched value."""

    line: int
    code: str
    change: float
    added: int
    removed: int
    """Like `added`, a number of keys or items."""
    added_keys: tuple[str, ...] = ()
    removed_keys: tuple[str, ...] = ()
    """The first few."""
    execution: int = 0
    """The last execution in which the line did this; 0 if that is the last that was watched."""


@dataclass(frozen=True)
class Watch:
    """A value that the user asked to see."""

    expression: str
    values: tuple[float | None, ...]
    """After each execution; None where it could not be read."""
    lines: tuple[WatchLine, ...]
    """The lines that changed the value, each with its latest change."""
    problem: str = ""


@dataclass(frozen=True)
class ResourceCount:
    """The descriptors or the threads that a finding takes."""

    name: str
    """Either "descriptor" or "thread"."""
    per_run: float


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
    _holder: str = field(default="", repr=False)
    """The path up to the reference that grows."""
    _resources: str = field(default="", repr=False)
    """Such as "1 descriptor"; what it takes each run besides bytes."""
    _built_by: SourceLine | None = field(default=None, repr=False)
    """The line that made the heaviest node of a retained autograd graph."""
    _remarks: tuple[str, ...] = field(default=(), repr=False)
    _chain: tuple[ChainRow, ...] = field(default=(), repr=False)
    _graph: Graph = field(default=Graph(), repr=False)
    _series: tuple[Series, ...] = field(default=(), repr=False)
    _period: int | None = field(default=None, repr=False)
    """Runs from one store to the next; None if it was not measured."""
    _run_unit: RunUnit = field(default="execution", repr=False)
    native_stack: tuple[NativeFrame, ...] = field(default=(), repr=False)
    """The native calls that allocate it, the innermost first; empty if that was not measured."""
    _verb: str = field(default="", repr=False)
    """What its line does, such as "reference taken", where the kind does not say."""
    fixed_cell: str | None = field(default=None, repr=False)
    """The cell's body with the fix applied; None unless that edit is known to be safe."""
    # An older pickle lacks these fields and reads the class's defaults, so none may use a `default_factory`.
    _rule: str = field(default="", repr=False)
    """The id of the rule that gave the summary and the advice, such as "kept-graph"."""
    _subject: str = field(default="", repr=False)
    """Where there is no holder, what grows: a class's name, a counter or a process."""
    _resource_counts: tuple[ResourceCount, ...] = field(default=(), repr=False)
    """The figures that `_resources` spells."""

    def export(self, path: StrPath) -> None:
        """Write this finding to a .svg, .png, .pdf, .dot, .html or .json file."""
        _renderer.export(self, path)


@dataclass(frozen=True)
class PeakPart:
    """Memory that is alive at the peak, old or new."""

    role: Role
    path: str
    """Empty if no name holds it."""
    bytes: int
    _detail: str = ""
    """Such as the module that made these activations, a shape, or a device other than the host."""


@dataclass(frozen=True)
class PeakStage:
    """One line of the run, for the picture."""

    line: SourceLine
    bytes_by_role: dict[str, int]
    """What is alive at the line's own highest point."""
    is_peak: bool = False


@dataclass(frozen=True)
class Peak:
    """The highest point of one run, or the point at which it failed to allocate."""

    bytes: int | None
    """The height above the start of the run; None if it was not measured."""
    bytes_by_device: dict[str, int]
    cell_line: CellLine | None
    source_line: SourceLine | None
    """In the user's deepest function; None if the cell's own line is the deepest."""
    parts: tuple[PeakPart, ...]
    """Largest first."""
    advice: tuple[str, ...] = ()
    """Each with what it would save, the most first."""
    requested: int | None = None
    """The bytes that a failed allocation asked for; None if none failed, or if its error does not say."""
    _error: str = ""
    """The class of that error."""
    _stages: tuple[PeakStage, ...] = ()
    """In the order in which they ran."""
    _notes: tuple[str, ...] = ()
    """Which high-water mark gave the height, and what could not be measured or left as it was."""


@dataclass(frozen=True, repr=False)
class Report:
    """What a check found. `print` it to read it."""

    verdict: Verdict
    executions: int
    """How often the cell ran, warm-ups included."""
    bytes_per_run: int | None
    """Growth in all heaps, counted once; for "cycle", garbage. None if it was not measured."""
    bytes_by_device: dict[str, int]
    findings: tuple[Finding, ...]
    """Largest first."""
    _warmups: int = 0
    _reason: str = ""
    """Why it is inconclusive, and what to try."""
    _notes: tuple[str, ...] = ()
    _changes: tuple[str, ...] = ()
    """The comparison with the cell's last check."""
    _ignored: tuple[Finding, ...] = ()
    _watches: tuple[Watch, ...] = ()
    _series: tuple[Series, ...] = ()
    _types: tuple[TypeChange, ...] = ()
    _source: tuple[str, ...] = ()
    """The cell's lines, from the magic's own."""
    _versions: dict[str, str] = field(default_factory=dict)
    _is_finished: bool = True
    """Whether the check ran to its end. If not, its figures may be far too low."""
    _run_unit: RunUnit = "execution"
    _forecast: str = ""
    """When memory will run out."""
    _is_live: bool = False
    """Whether the job was still running."""
    peak: Peak | None = None
    """None unless it was asked for, or a run failed to allocate."""
    _unlisted: tuple[Finding, ...] = ()
    """Growth on which the verdict does not rest, for the next check's comparison. It has a size and little else."""

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON values, in the format that `load` reads."""
        return {"format": FORMAT, **encode(self)}

    def export(self, path: StrPath) -> None:
        """Write the referrer graph (.svg, .png, .pdf, .dot) or the whole report (.html, .json)."""
        _renderer.export(self, path)

    def __repr__(self) -> str:
        return _renderer.text(self)

    def _repr_html_(self) -> str:
        return _renderer.html(self)


@dataclass(frozen=True)
class Holding:
    """A row of %leakwhy."""

    path: str
    detail: str
    release: str
    """The statements that let go; empty if a library holds it."""


@dataclass(frozen=True)
class Inventory:
    """What %leakwhy found."""

    title: str
    holdings: tuple[Holding, ...]
    graph: Graph
    notes: tuple[str, ...]


def load(path: StrPath) -> Report:
    """Read a report that was exported as .json. Raises ValueError if the file is damaged or too new."""
    content = Path(os.path.expanduser(path)).read_bytes()
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a leakmagic report: it is not valid JSON ({error})") from None
    version = data.get("format") if isinstance(data, dict) else None
    if version is None:
        raise ValueError(f"{path} is not a leakmagic report: it has no format number")
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is damaged, or is not a leakmagic report: format should be a whole number from 1")
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}, but this leakmagic reads up to {FORMAT}: upgrade leakmagic")
    try:
        return decode(Report, data)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
