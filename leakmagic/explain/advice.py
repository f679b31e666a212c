"""The kind of a finding, its summary and its fix.

The first rule that applies wins, so add a rule above any that is wider.
`Facts` lists what a rule can test. Texts are templates over the fields of `_words`,
and a summary may also use those of `Sentence`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from leakmagic.explain.facts import Facts
from leakmagic.explain.sentence import Sentence
from leakmagic.heap.kinds import Family
from leakmagic.heap.links import Step, Via
from leakmagic.units import spell_bytes

Release = Literal["hook", "figure", "widget", "descriptor", "grad"]
"""What a statement takes, and a later one can give back."""


@dataclass(frozen=True)
class Case:
    """What a rule can test: the facts of one cause, and how it grows."""

    facts: Facts
    is_garbage: bool
    has_nodes: bool
    """Whether autograd nodes are among what grows."""
    count: float
    """The entries that are gained in each run that stores some."""
    resources: tuple[str, ...]
    """The names of the resources that grow with it: "descriptor" or "thread"."""

    def is_by(self, *manners: str) -> bool:
        """Return whether it grows in one of these manners."""
        return self.facts.manner in manners

    def stores(self, *classes: str) -> bool:
        """Return whether what is kept is of one of these classes, given as `module.name`."""
        return not self.facts.stored_classes.isdisjoint(classes)

    def passes(self, *classes: str) -> bool:
        """Return whether the path to the holder passes an instance of one of these classes."""
        return not self.facts.holder_classes.isdisjoint(classes)

    def holder_is(self, ending: str) -> bool:
        """Return whether the holder's own variable or attribute name has this ending."""
        return self.facts.holder_name.endswith(ending)

    def holder_is_in(self, *attributes: str) -> bool:
        """Return whether the path to the holder passes one of these attributes."""
        return any(Step(Via.ATTRIBUTE, name) in self.facts.holder_steps for name in attributes)

    def keeps(self, *families: Family) -> bool:
        """Return whether what is kept is of one of these families."""
        return bool(self.facts.families) and self.facts.families[0] in families

    def goes_through(self, family: Family) -> bool:
        """Return whether the way from what is kept to the memory passes an object of this family."""
        return family in self.facts.families

    def pins_native(self) -> bool:
        """Return whether the entries of a user's container pin far more native memory than they show."""
        is_the_users = self.is_by("entries") and not (self.facts.is_in_library or self.facts.is_held_from_c)
        return is_the_users and self.facts.native_bytes > 0 and not self.goes_through(Family.TENSOR)


@dataclass(frozen=True)
class Rule:
    """A kind of cause, and its fix."""

    id: str
    """Reports store it, so it must not change."""
    kind: str
    applies: Callable[[Case], bool]
    summary: str
    advice: str
    """The action that makes the holder let go of everything. A clause on what that frees is appended."""
    lightens: bool = False
    """Whether storing a lighter form of what is kept, such as a number for a tensor, may do as well."""
    release: Release | None = None
    """What an edit of the cell may give back."""
    alternative: str = ""
    """A second action, which makes a closure let go of what it captures."""
    frees: Literal["what is cut", "all", "unknown"] = "what is cut"
    """Most advice cuts references, and is weighed on the snapshot."""


class Advice(NamedTuple):
    """A rule's texts, in the user's names."""

    rule: Rule
    summary: Sentence
    text: str
    alternative: str


PLAIN_NUMBERS = "plain-numbers"
"""The id of the rule for a list of numbers, which is probably intended."""
_NUMBERS = ("int", "float", "bool", "float32", "float64", "int64")
FUTURES = ("_asyncio.Future", "asyncio.futures.Future")
_THEIRS = "the bug is probably theirs: try its latest release, or send them this report"
_GRAD = Step(Via.ATTRIBUTE, "grad")
_RING_SUMMARY = "{a_run} leaves {stored} in a reference cycle{fate}"
_SMALL_OBJECTS = "{a_run} leaves small Python objects, such as numbers or strings, that nothing refers to"
_NATIVE = "native memory grows{culprits}, and no Python object or tensor accounts for it"
_LOST = "{a_run} leaves {a_stored} that no Python object holds"
_PINS = "{holder} keeps {a_stored} {each_run}, which pins {native} of native memory"
_COPY_OUT = "store a copy of the values that you need, as plain lists or strings (its own clone may share them)"
_CREATE_GRAPH = (
    "backward(create_graph=True) ties .grad to a graph that holds its own tensor: "
    "use torch.autograd.grad, or set .grad = None after each step"
)

_WITHOUT_A_NAME = [
    Rule(
        "child-process",
        "native",
        lambda case: case.is_by("native") and case.facts.source == "child",
        "{place} grows, and not this process",
        "check the code that it runs; a DataLoader worker also grows as it reads a long Python list, "
        "so keep the dataset in a numpy array or a tensor",
    ),
    Rule(
        "device-memory",
        "native",
        lambda case: case.is_by("native") and case.facts.source == "device",
        "the {place} grows, and no tensor that Python can reach accounts for it",
        "C++ code holds these tensors, such as an extension, a compiled graph or a cache by shape: "
        "on CUDA, torch.cuda.memory._record_memory_history() shows where they are made",
    ),
    Rule(
        "lost-blocks-in-library",
        "native",
        lambda case: case.is_by("native") and case.facts.source == "blocks" and bool(case.facts.library),
        _SMALL_OBJECTS,
        "C code in {library} made them and never released them, so " + _THEIRS,
    ),
    Rule(
        "lost-blocks",
        "native",
        lambda case: case.is_by("native") and case.facts.source == "blocks",
        _SMALL_OBJECTS,
        "C code made them and never released them: look for a missing Py_DECREF, or try another release of the library",
    ),
    Rule(
        "native-in-library",
        "native",
        lambda case: case.is_by("native") and bool(case.facts.library),
        _NATIVE,
        "native code in {library} keeps or loses this memory: unless you have missed a close or free call, "
        + _THEIRS
        + "; until then make that call less often, in another way, or in a subprocess",
    ),
    Rule(
        "native",
        "native",
        lambda case: case.is_by("native"),
        _NATIVE,
        "C or C++ code keeps or loses this memory: look for a missing free or close call, or a cycle of "
        "shared_ptr; in a library, try another release or operation, or do this work in a subprocess",
    ),
    Rule(
        "open-descriptor",
        "resource",
        lambda case: case.is_by("resource") and case.resources == ("descriptor",),
        "{a_run} leaves a file descriptor open",
        "close what the line opens: use a with block, or os.close for a bare descriptor",
        release="descriptor",
    ),
    Rule(
        "running-thread",
        "resource",
        lambda case: case.is_by("resource"),
        "{a_run} leaves a thread running",
        "stop and join the thread or shut down its pool, or start it once outside the cell",
    ),
    Rule(
        "hidden-cycle-in-library",
        "cycle",
        lambda case: case.is_by("lost") and bool(case.facts.hiding) and bool(case.facts.library),
        "{a_run} leaves {stored} in a cycle through {hiding}, which the collector cannot free",
        "unlink the {hiding} from the {stored} when you are done: it hides its references from the collector, "
        "having no tp_traverse that shows them; it is from {library}, and " + _THEIRS,
    ),
    Rule(
        "hidden-cycle",
        "cycle",
        lambda case: case.is_by("lost") and bool(case.facts.hiding),
        "{a_run} leaves {stored} in a cycle through {hiding}, which the collector cannot free",
        "unlink the {hiding} from the {stored} when you are done, or give it a tp_traverse that shows that reference",
    ),
    Rule(
        "lost-function",
        "closure",
        lambda case: case.is_by("lost") and case.keeps(Family.FUNCTION) and not case.facts.library,
        "{a_run} leaves a function {stored} that only an unexplained reference count keeps alive",
        "no Python object holds it, so C code took a reference and never released it: "
        "make the function only when it is needed, or add the missing Py_DECREF",
    ),
    Rule(
        "lost-or-saved-tensor",
        "native",
        lambda case: case.is_by("lost") and case.facts.may_be_saved,
        "{a_run} leaves {a_stored} that no Python object holds, though an autograd node may",
        "free the graphs that other findings keep; if there are none, look for a graph that holds itself, through "
        "a pack hook, save_for_backward or create_graph=True, or for C code that never releases it",
        frees="unknown",
    ),
    Rule(
        "lost-in-library",
        "native",
        lambda case: case.is_by("lost") and bool(case.facts.library),
        _LOST,
        "a reference to the {stored} is taken by {library} and never released: unless it has a call that lets go, "
        + _THEIRS
        + "; until then pass it the same object each time, or avoid that call",
    ),
    Rule(
        "lost-object",
        "native",
        lambda case: case.is_by("lost"),
        _LOST,
        "C code or a running function has the reference: find where it is passed on, and add the release or Py_DECREF",
    ),
    Rule(
        "scattered",
        "container",
        lambda case: case.is_by("scattered"),
        "{a_run} stores {a_stored} in another place, such as {holder}",
        "drop the parts of that structure which you are done with, or start a new one now and then",
    ),
    Rule(
        "unknown-holder",
        "container",
        lambda case: case.is_by("unknown"),
        "objects accumulate, and their holder was not found",
        "check smaller parts of the cell to see which one grows",
    ),
    Rule(
        "graph-hook",
        "hook",
        lambda case: case.is_by("hook"),
        "{holder} holds the graph that it is registered on",
        "the collector cannot see this cycle: let the hook hold a detach()ed tensor or a weak reference, "
        "or call remove() on its handle after backward",
        release="hook",
    ),
    Rule(
        "exception-cycle",
        "exception",
        lambda case: case.is_by("ring") and case.stores("builtins.traceback"),
        "a kept exception and the frames of its traceback hold each other",
        "keep str(error) instead of the exception, or clear the variable in a finally block",
    ),
    Rule(
        "pack-hook",
        "autograd-graph",
        lambda case: case.is_by("ring") and case.facts.has_pack_hook,
        "a pack hook returns a tensor that holds the node which saves it",
        "return tensor.detach() from the pack hook",
    ),
    Rule(
        "grad-cycle",
        "autograd-graph",
        lambda case: case.is_by("ring") and _GRAD in case.facts.steps and case.goes_through(Family.NODE),
        "{a_run} leaves a tensor whose .grad holds it through a graph",
        _CREATE_GRAPH,
        release="grad",
    ),
    Rule(
        "hook-cycle",
        "hook",
        lambda case: case.is_by("ring") and any(str(step.key).endswith("_hooks") for step in case.facts.steps),
        "a hook holds the object that it is registered on{fate}",
        "call remove() on the hook's handle when you are done, or let the hook hold a weak reference",
        release="hook",
    ),
    Rule(
        "node-closure-cycle",
        "closure",
        lambda case: case.is_by("ring") and case.goes_through(Family.NODE) and bool(case.facts.captured),
        "an autograd node holds {function}, which holds the node's own output through {captured}",
        "let {function} capture only the tensors that it needs, and not {captured}",
    ),
    Rule(
        "saved-view-cycle",
        "autograd-graph",
        lambda case: case.is_by("ring") and any(step.via is Via.SAVED for step in case.facts.steps),
        "an autograd node saves a tensor that holds the node itself",
        "pass the output itself to save_for_backward, not a view of it, and take the view in backward",
    ),
    Rule(
        "ctx-cycle",
        "cycle",
        lambda case: case.is_by("ring") and case.goes_through(Family.NODE),
        "an autograd node holds its own output{fate}",
        "keep tensors with ctx.save_for_backward, not as attributes of ctx",
    ),
    Rule(
        "object-array-cycle",
        "cycle",
        lambda case: case.is_by("ring") and case.goes_through(Family.ARRAY),
        _RING_SUMMARY,
        "the collector cannot see into an object array: use a list, or make the reference back a weakref",
    ),
    Rule(
        "recursive-closure",
        "cycle",
        lambda case: case.is_by("ring") and case.facts.function == case.facts.captured != "",
        "the nested function {function} calls itself, so it holds itself and all that it captures",
        "move {function} to the top level and pass it its data, or del {function} before returning",
    ),
    Rule(
        "closure-cycle",
        "cycle",
        lambda case: case.is_by("ring") and bool(case.facts.captured),
        _RING_SUMMARY,
        "{function} captures {captured}, which holds it in turn: "
        "capture only the values that it needs or a weakref, or drop the function after use",
    ),
    Rule(
        "library-cycle",
        "cycle",
        lambda case: case.is_by("ring") and case.facts.is_in_library,
        _RING_SUMMARY,
        "the cycle is a library's own: reuse one {stored} if you can, or call gc.collect() after dropping a large one",
        frees="all",
    ),
    Rule(
        "cycle",
        "cycle",
        lambda case: case.is_by("ring"),
        _RING_SUMMARY,
        "make one of these references a weakref, or set it to None when you are done",
    ),
]

_WITH_A_NAME = [
    Rule(
        "notebook-history",
        "notebook",
        lambda case: case.facts.is_in_history or case.holder_is_in("user_ns_hidden", "output_hist"),
        "the notebook keeps each result in {holder}",
        "end the cell with ; or an assignment, and free a result such as Out[7] with %xdel _7",
    ),
    Rule(
        "reraised-exception",
        "exception",
        lambda case: case.keeps(Family.OTHER) and case.facts.stored == "traceback" and not case.is_by("entries"),
        "{holder} gains frames each time that the same exception is raised",
        "raise a new exception each time, or raise error.with_traceback(None)",
    ),
    Rule(
        "kept-exception",
        "exception",
        lambda case: case.stores("builtins.BaseException", "builtins.traceback"),
        "{holder} keeps an exception {each_run}, with every variable of the frames that it passed through",
        "keep the text of the error, and remove the exception from {name}",
        lightens=True,
    ),
    Rule(
        "thread-owner",
        "resource",
        lambda case: case.facts.owns_threads and case.is_by("entries") and case.facts.stored != "Thread",
        "{holder} keeps {a_stored} {each_run}, with a thread that is still running",
        "remove and close each {stored} when you are done with it, so that its thread ends, or make it only once",
    ),
    Rule(
        "kept-thread",
        "resource",
        lambda case: case.stores("threading.Thread") or "thread" in case.resources,
        "{a_run} leaves a thread running, with all that it uses",
        "stop and join the thread or shut down its pool, or start it once outside the cell",
    ),
    Rule(
        "open-figure",
        "resource",
        lambda case: (
            case.stores("matplotlib.figure.Figure", "matplotlib.backend_bases.FigureManagerBase")
            and case.facts.is_in_library
        ),
        "pyplot keeps each {run}'s figure open",
        "call plt.close(fig) when you are done with it, and leave the rest to the collector",
        release="figure",
    ),
    Rule(
        "open-widget",
        "resource",
        lambda case: case.stores("ipywidgets.widgets.widget.Widget", "comm.base_comm.BaseComm"),
        "{a_run} leaves a widget open",
        "make the widget once and update it, or close() it and also its .layout and .style",
        release="widget",
    ),
    Rule(
        "kept-future",
        "resource",
        lambda case: case.stores(*FUTURES),
        "{holder} keeps a task or a future {each_run}",
        "cancel the tasks that you no longer wait for, and drop those that are done",
    ),
    Rule(
        "kept-generator",
        "resource",
        lambda case: case.stores("builtins.generator", "builtins.coroutine"),
        "{holder} keeps a suspended generator {each_run}, with its local variables",
        "close it when you have read enough, as a with block does, and do not keep it",
    ),
    Rule(
        "logging-handler",
        "hook",
        lambda case: case.stores("logging.Handler"),
        "{holder} gains a logging handler {each_run}",
        "add the handler once, or call removeHandler and close when you are done",
    ),
    Rule(
        "added-hook",
        "hook",
        lambda case: case.is_by("entries") and case.holder_is("_hooks"),
        "{holder} gains a hook {each_run}",
        "register the hook once, or keep its handle and call remove() after the step",
        release="hook",
    ),
    Rule(
        "shared-memory-tensor",
        "resource",
        lambda case: "descriptor" in case.resources and not case.has_nodes and case.facts.is_in_shared_memory,
        "{holder} keeps a tensor in shared memory {each_run}, which takes a file descriptor",
        "a DataLoader's workers send their batches that way: store the tensor's .clone()",
        frees="unknown",
    ),
    Rule(
        "kept-descriptor",
        "resource",
        lambda case: "descriptor" in case.resources and not case.has_nodes,
        "{holder} keeps something open {each_run}",
        "close it when you are done, with a with block, and do not keep it",
    ),
    Rule(
        "lru-cache",
        "cache",
        lambda case: case.passes("functools._lru_cache_wrapper"),
        "the cache of {holder} gains an entry {each_run}",
        "it keeps every argument, self included, and tensors never match by value: "
        "cache by plain values with a small maxsize, or use cached_property on a method",
    ),
    Rule(
        "weak-key-dict",
        "cache",
        lambda case: case.passes("weakref.WeakKeyDictionary"),
        "{holder} is keyed weakly, but its keys stay alive",
        "if a value refers to its own key, make that reference a weakref",
    ),
    Rule(
        "warning-registry",
        "cache",
        lambda case: case.holder_is("__warningregistry__"),
        "Python remembers each distinct warning text",
        "use one fixed text, or log the detail instead",
    ),
    Rule(
        "itertools-cycle",
        "container",
        lambda case: case.passes("itertools.cycle"),
        "{holder} is an itertools.cycle, which keeps every item that it yields",
        "loop instead: while True: yield from source",
    ),
    Rule(
        "default-argument",
        "container",
        lambda case: case.holder_is_in("__defaults__", "__kwdefaults__"),
        "a default argument, {holder}, is shared by all calls and keeps growing",
        "make the default None, and make a new container inside the function",
    ),
    Rule(
        "kept-callback",
        "hook",
        lambda case: case.is_by("entries") and case.keeps(Family.METHOD),
        "{holder} keeps the callback {stored} {each_run}, with its object",
        "register it once, or unregister it when you are done",
    ),
    Rule(
        "closure-chain",
        "closure",
        lambda case: case.is_by("chain") and case.keeps(Family.FUNCTION),
        "each new {holder} captures the one before it",
        "capture the value that it needs, not the previous function",
    ),
    Rule(
        "kept-closure",
        "closure",
        lambda case: case.is_by("entries") and case.keeps(Family.FUNCTION) and bool(case.facts.captured),
        "{holder} keeps a closure {each_run}, which captures {captured}",
        "remove the closure from {name} after use",
        alternative="let {function} capture a small summary instead of {captured}",
    ),
    Rule(
        "kept-function",
        "closure",
        lambda case: case.is_by("entries") and (case.keeps(Family.FUNCTION) or case.facts.stored == "partial"),
        "{holder} keeps a function {each_run}",
        "remove it from {name} after use, or make it only when it is needed",
    ),
    Rule(
        "grad-graph",
        "autograd-graph",
        lambda case: case.has_nodes and case.facts.holder_steps[-1:] == (_GRAD,),
        "{holder} adds each {run}'s graph to its own",
        _CREATE_GRAPH,
    ),
    Rule(
        "kept-graph",
        "autograd-graph",
        lambda case: case.has_nodes and case.is_by("entries"),
        "{holder} keeps an autograd graph {each_run}",
        "empty {name} when you have used it",
        lightens=True,
    ),
    Rule(
        "graph-chain",
        "autograd-graph",
        lambda case: case.has_nodes,
        "{holder} chains each {run}'s autograd graph to the last",
        "keep no graph in {name}: detach() what goes into it, and reset it when you have used it",
        lightens=True,
    ),
    Rule(
        "kept-view",
        "tensor-view",
        lambda case: case.is_by("entries") and case.facts.pinned is not None,
        "{holder} keeps a view of {view} {each_run}, which pins {pinned}",
        "remove the views from {name} when you have used them",
        lightens=True,
    ),
    Rule(
        "native-slice",
        "tensor-view",
        lambda case: case.pins_native() and case.facts.is_cut_out,
        _PINS,
        "if it is a slice or an element, it keeps the whole of what it came from: " + _COPY_OUT + "; "
        "if not, remove entries from {name} when you are done with them",
    ),
    Rule(
        "pinned-native",
        "container",
        lambda case: case.pins_native(),
        _PINS,
        "drop entries from {name} when you are done with them; if they are parts of something larger, " + _COPY_OUT,
    ),
    Rule(
        "sparse-gradient",
        "tensor",
        lambda case: case.keeps(Family.TENSOR) and case.facts.holder_steps[-1:] == (_GRAD,),
        "{holder} is larger {each_run}",
        "a sparse gradient grows until it is cleared: call zero_grad() on its module too",
    ),
    Rule(
        "larger-tensor",
        "tensor",
        lambda case: case.keeps(Family.TENSOR) and case.is_by("larger"),
        "{holder} is a larger tensor {each_run}",
        "reset it between uses, or keep only {latest}",
    ),
    Rule(
        "kept-tensor",
        "tensor",
        lambda case: case.is_by("entries") and case.goes_through(Family.TENSOR) and not case.facts.is_in_library,
        "{holder} keeps {a_stored} {each_run}",
        "empty or reset {name} when you have used it, or keep a running result instead",
        lightens=True,
    ),
    Rule(
        PLAIN_NUMBERS,
        "container",
        lambda case: case.is_by("entries") and case.facts.stored in _NUMBERS and case.facts.is_appended,
        "{holder} keeps plain numbers, which is probably intended",
        "nothing, if you want them all; otherwise use collections.deque(maxlen=n)",
    ),
    Rule(
        "chain",
        "container",
        lambda case: case.is_by("chain"),
        "each new {holder} holds the one before it",
        "carry over only the plain value that you need, not the object",
    ),
    Rule(
        "larger",
        "container",
        lambda case: case.is_by("larger"),
        "{holder} is larger {each_run}",
        "drop the part that you have used, or keep only {latest}",
    ),
    Rule(
        "structure",
        "container",
        lambda case: case.is_by("structure"),
        "{holder} is a structure that gains {stored} objects {each_run}",
        "unlink the parts that you are done with, or start a new one now and then",
    ),
    Rule(
        "held-from-c",
        "container",
        lambda case: case.facts.is_held_from_c,
        "{holder} keeps {a_stored} {each_run}",
        "C code or an iterator holds that container: empty it as you go, or ask for a way that does not keep them",
    ),
    Rule(
        "library-cache",
        "cache",
        lambda case: case.facts.is_in_library,
        "a library's {holder} keeps {a_stored} {each_run}",
        "make that call once, outside the loop, or look for the library's own way to release or clear it",
    ),
    Rule(
        "kept-entries",
        "container",
        lambda case: case.is_by("entries"),
        "{holder} keeps {a_stored} {each_run}",
        "remove entries from {name} when you are done with them, or give it a limit",
        lightens=True,
    ),
]

RULES = _WITHOUT_A_NAME + _WITH_A_NAME


def advise(case: Case) -> Advice:
    """Return the first rule that applies, with the user's names filled in."""
    rule, words = next(rule for rule in RULES if rule.applies(case)), _words(case)
    return Advice(
        rule, Sentence(rule.summary, words), rule.advice.format_map(words), rule.alternative.format_map(words)
    )


def _words(case: Case) -> dict[str, str]:
    """Return the names and figures that fill a rule's templates."""
    facts = case.facts
    view, pinned = facts.pinned or (0, 0)
    stored = facts.stored or "object"
    return {
        "holder": facts.holder,
        "stored": stored,
        "a_stored": _amount_stored(case, stored),
        "function": facts.function,
        "captured": facts.captured,
        "name": facts.name.spell(),
        "latest": "its latest part" + (f", as in {facts.latest}" if facts.latest else ""),
        "view": spell_bytes(view),
        "pinned": spell_bytes(pinned),
        "fate": ", until the collector runs" if case.is_garbage else ", which the collector cannot free",
        "place": facts.place,
        "culprits": f" in {' → '.join(facts.culprits)}" if facts.culprits else "",
        "library": facts.library,
        "hiding": facts.hiding,
        "native": spell_bytes(facts.native_bytes),
    }


def _amount_stored(case: Case, name: str) -> str:
    """Return text such as "one Tensor" or "3 Tensor objects"."""
    if case.facts.source == "blocks":
        return f"{name} objects"
    if case.is_by("entries") and case.count >= 1.5:
        return f"{case.count:,.0f} {name} objects"
    return f"one {name}"
