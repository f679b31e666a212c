"""Findings in child processes, written up by the object that started them."""

from dataclasses import replace
from typing import NamedTuple

from leakmagic.detect.trend import Shape
from leakmagic.explain.explanation import Diagnosis, Explanation, Remedy, restated
from leakmagic.explain.sentence import Sentence
from leakmagic.features.workers.owners import Loading, Owner
from leakmagic.heap.links import Via
from leakmagic.heap.names import Names
from leakmagic.heap.paths import Path
from leakmagic.heap.roots import Tier
from leakmagic.report import Arrow, Box, ChainRow, Graph
from leakmagic.units import plural, spell_bytes

_MOST_LISTED = 4
_COPY_ADVICE = (
    "reading a Python object writes to its reference count, so a forked worker copies its page: keep {0} in a tensor, "
    "an Arrow table or a numpy array whose dtype is not object"
)


class Crew(NamedTuple):
    """The processes behind a growth."""

    growing: tuple[tuple[int, int], ...]
    """Their numbers and pids."""
    size: int
    height: int
    """The bytes that they have gained."""
    is_loader: bool
    is_over: bool
    was_restarted: bool = False


class Naming(NamedTuple):
    """What the user calls their owner."""

    path: str
    """Empty if it has no name."""
    title: str
    class_name: str
    is_pool: bool
    code: str = ""
    """The path as an expression, if it is one."""
    function: str = ""
    """The one in which it is, if that starts from a local."""
    loading: Loading | None = None
    dataset: str = ""
    """Its class."""
    copied: str = ""
    """The path of the container that is copied."""


def naming(names: Names, owner: Owner, copied: int | None) -> Naming:
    route, class_name, loading = names.route(owner.node), names.name(owner.node), owner.loading
    root = names.snapshot.roots[names.snapshot.lineage(owner.node)[0]]
    path = route.path.spell() if root.tier is not Tier.UNNAMED else ""
    title = path or f"a {class_name}"
    if loading and not (path and route.is_users):
        class_name, dataset = "DataLoader", names.route(loading.dataset)
        path = dataset.path.spell() if dataset.is_users else path
        title = f"the DataLoader over {path}" if dataset.is_users else path or "a DataLoader"
    is_plain = route.is_users and all(step.via in (Via.ATTRIBUTE, Via.INDEX, Via.KEY) for step in route.path.steps)
    function = root.code.co_name if root.code and route.path.root == root.name else ""
    code = Path(root.variable if function else route.path.root, route.path.steps).spell()
    return Naming(
        path,
        title,
        class_name,
        owner.is_pool,
        code if is_plain and not root.is_namespace and "…" not in code else "",
        function,
        loading,
        names.name(loading.dataset) if loading else "",
        "" if copied is None else names.route(copied).path.spell(),
    )


def rewritten(explanation: Explanation, name: Naming, crew: Crew, noun: str) -> Explanation:
    """`noun` is the target's."""
    growth, remarks = explanation.growths[0], []
    who = f"the workers of {name.title}" if name.is_pool else f"{explanation.name}, which is {name.title},"
    path, subject = name.path, f"the memory of {who}"
    if growth.limit:
        path = name.copied or path
        what = name.copied or "a long container"
        words = {"who": who, "copy": "copy" if name.is_pool else "copies", "what": what}
        words["size"] = spell_bytes(growth.limit.size)
        rule, summary = "copied-pages", Sentence("{who} {copy} {what} on reading it, up to {size}", words)
        advice, does = _COPY_ADVICE.format(what), f"{spell_bytes(crew.height)} copied"
        if crew.size == 1:
            remarks.append("with one worker, our own reading of these objects makes the same copy")
    else:
        template = "{who} keep more memory {each_run}" if name.is_pool else "{who} grows, and not this process"
        rule, summary = "growing-workers", Sentence(template, {"who": who})
        advice, does = _way_in(name, noun), f"{spell_bytes(crew.height)} gained"
        if growth.shape is Shape.GROWING and (crew.is_over or crew.was_restarted):
            remarks.append("it is freed when the workers end, so its peak grows with the length of an epoch")
        if name.loading and name.loading.has_setup:
            remarks.append("without workers, worker_init_fn is not called: do its work first, if the dataset needs it")
    kind = f"{name.class_name} over {name.dataset}" if name.dataset else name.class_name
    boxes = Box("name", name.title, (kind,)), Box("native", _listed(crew, name.is_pool), (does,))
    finding = replace(
        explanation.finding,
        path=path,
        _holder=path,
        _subject="" if path else name.title,
        _remarks=(*explanation.finding._remarks, *remarks),
        _chain=(ChainRow(name.title, kind), ChainRow(boxes[1].title, does, grows=True)),
        _graph=Graph(boxes, (Arrow(0, 1, "runs", grows=True),), len(boxes)),
    )
    warmups = finding._series[0].executions[0] - growth.points[0][0]
    return restated(
        explanation._replace(finding=finding, as_leak=Diagnosis(rule, summary, Remedy(advice)), name=subject),
        explanation.growths,
        warmups,
    )


def _listed(crew: Crew, is_pool: bool) -> str:
    if len(crew.growing) > _MOST_LISTED:
        return f"{len(crew.growing)} of {plural(crew.size, 'worker')}"
    if not is_pool:
        return f"pid {crew.growing[0][1]}"
    listed = ", ".join(f"worker {number} (pid {pid})" for number, pid in crew.growing)
    return f"{listed} of {crew.size}" if len(crew.growing) < crew.size else listed


def _way_in(name: Naming, noun: str) -> str:
    """A child's objects cannot be seen from here, so its work must be done in this process."""
    if not name.loading:
        return "its objects cannot be seen from here: call the code that it runs in leakmagic.check() for the holder"
    lead = "the dataset or collate_fn keeps it; for the holder and the line,"
    if name.code and not name.function and noun != "script":
        call = "import leakmagic; print(leakmagic.check(lambda: next(its_batches)))"
        return f"{lead} run: {name.loading.twin.format(name.code)}; {call}"
    if name.code and name.loading.without_workers:
        where = f" in {name.function}()" if name.function else ""
        line = name.loading.without_workers.format(name.code)
        return f"{lead} run this again with one more line before the loop{where}: {line}"
    return f"{lead} make the DataLoader with num_workers=0 and run this again"
