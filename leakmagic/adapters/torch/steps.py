"""torch's global hooks, set so that its compiler never sees them: it would trace them, and guard on their number."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack
from threading import get_ident
from types import FrameType
from typing import Any

from leakmagic.adapters.imports import ImportWatch
from leakmagic.faults import Faults
from leakmagic.heap.classes import attributes, class_name
from leakmagic.heap.kinds import OnModuleCall, OnOptimizerStep, StepHooks

_COMPILER = "torch._dynamo.eval_frame"


class TorchSteps(StepHooks):
    """Tells of each outermost optimizer step and module call."""

    def __init__(
        self,
        torch: Any,
        hide: Callable[[Callable[..., Any]], Callable[..., Any]],
        on_step: OnOptimizerStep,
        on_call: OnModuleCall | None,
        faults: Faults,
    ) -> None:
        self._torch, self._hide, self._on_step, self._on_call, self._faults = torch, hide, on_step, on_call, faults
        self._undo, self._imports = ExitStack(), ImportWatch()
        self._is_open = True
        self._wants_calls = False
        self._compiled: dict[int, int] = {}
        """By thread, the address of the frame that entered compiled code."""
        self._module_hooks: dict[int, Any] = {}
        self._graph_task = getattr(torch._C, "_current_graph_task_id", lambda: -1)

    def open(self) -> None:
        with self._faults.losing("the optimizer's steps"):
            self._hook_optimizers()
        if self._on_call:
            with self._faults.losing("the calls of modules"):
                self._prepare_module_hook()
                self._imports.when_imported(_COMPILER, self._hook_compiler)
                self.watch_modules(True)

    def close(self) -> None:
        self._is_open = False
        self._settle()
        self._imports.close()
        self._undo.close()

    def _replace(self, names: dict[str, Any], name: str, ours: Any) -> None:
        former = {name: names[name]} if name in names else {}

        def restore() -> None:
            if names.get(name) is ours:  # if not, it is still called through its successor, and does nothing
                names.update(former) if former else names.pop(name)

        self._undo.callback(restore)
        names[name] = ours

    def _hook_optimizers(self) -> None:
        """Only running code calls the table's `values`. The compiler reads its entries, and finds none of ours."""
        names = attributes(sys.modules.get("torch.optim.optimizer"))
        table = names.get("_global_optimizer_post_hooks")
        if table is None:  # before torch 2.0
            return
        others = table.values

        def after_step(optimizer: Any, args: object, kwargs: object) -> None:
            # An optimizer may step another. Compiled, the rest of torch's `wrapper` has a longer name.
            steps = sum(one.f_globals is names and "wrapper" in one.f_code.co_name for one in _stack())
            if steps <= 1 and self._is_open:
                self._on_step(optimizer, _work_of(optimizer), self._graph_task() != -1)

        hook = self._hide(after_step)

        def values() -> Iterable[Any]:
            return [*others(), hook]

        self._replace(vars(table), "values", self._hide(values))

    def _prepare_module_hook(self) -> None:
        torch = self._torch
        names = vars(torch.nn.modules.module)
        self._module_hooks = table = names["_global_forward_pre_hooks"]
        # Checkpointing calls modules again in the backward pass.
        enclosing = (
            torch.nn.Module._call_impl,
            torch.autograd.backward,
            torch.autograd.function.BackwardCFunction.apply,
        )
        self._enclosing = {id(function.__code__) for function in enclosing}
        self._is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)

        # A compiled module warns if there is any global hook.
        if has_any := names.get("_has_any_global_hook"):
            others = [one for name, one in names.items() if name.startswith(("_global_forward", "_global_backward"))]

            def has_any_other() -> bool:
                return has_any() and sum(map(len, others)) > (id(self) in table)

            self._replace(names, "_has_any_global_hook", has_any_other)

    def watch_modules(self, on: bool) -> None:
        self._wants_calls = on
        self._settle()

    def _settle(self) -> None:
        """With no lock, which a fork could leave held: whichever thread comes last puts it right."""
        while (id(self) in self._module_hooks) != (
            is_wanted := self._is_open and self._wants_calls and not self._compiled
        ):
            if is_wanted:
                self._module_hooks[id(self)] = self._before_forward
            else:
                self._module_hooks.pop(id(self), None)

    def _before_forward(self, module: Any, args: object) -> None:
        if self._is_compiling():  # an export traces without entering compiled code
            return
        frame = sys._getframe(1)
        if id(frame.f_code) not in self._enclosing:  # newer releases call hooks from an inner function
            frame = frame.f_back  # type: ignore[assignment]
        if self._is_outermost(frame):
            compiled = attributes(module).get("_modules", {}).get("_orig_mod")
            self._tell(module, class_name(type(module if compiled is None else compiled)))

    def _is_outermost(self, frame: Any) -> bool:
        enclosing = self._enclosing
        while frame := frame.f_back:
            if id(frame.f_code) in enclosing:
                return False
        is_traced = attributes(sys.modules.get("torch.fx._symbolic_trace")).get("_is_fx_tracing_flag")
        return not (is_traced or self._torch._C._get_tracing_state() or self._graph_task() != -1)

    def _tell(self, callee: object, name: str) -> None:
        if self._on_call and self._is_open and self._wants_calls:
            self._on_call(callee, name)

    def _hook_compiler(self) -> None:
        """The module hook is away while compiled code runs. A call of that code counts in its place."""
        names, compiled = attributes(sys.modules.get(_COMPILER)), self._compiled

        def switch(callback: object) -> object:
            # The compiler may be on, and would take any Python function that we call. Not so at the outermost level.
            frame, thread = sys._getframe(1), get_ident()
            while frame.f_code is code and frame.f_back:
                frame = frame.f_back
            if thread not in compiled:
                if callback is not None and self._is_open:
                    self._enter_compiled(frame)
                return original(callback)
            prior = original(callback)
            if compiled[thread] == id(frame):
                del compiled[thread]
                self._settle()
            return prior

        code = switch.__code__
        try:
            name = "_maybe_set_eval_frame" if "_maybe_set_eval_frame" in names else "set_eval_frame"
            original = names[name]
            names["skip_code"](code)
            self._replace(names, name, switch)
        except Exception as error:
            self._faults.note("the calls of modules", error)
            self._module_hooks.pop(id(self), None)
            self._module_hooks = {}

    def _enter_compiled(self, frame: FrameType) -> None:
        if self._wants_calls and self._is_outermost(frame):
            # `Module.compile()` compiles a method of the module.
            function = frame.f_locals.get("fn")
            function = getattr(function, "__wrapped__", function)
            owner = getattr(function, "__self__", None)
            if owner is None:
                self._tell(getattr(function, "__code__", frame.f_code), getattr(function, "__name__", "compiled code"))
            else:
                self._tell(owner, class_name(type(owner)))
        self._compiled[get_ident()] = id(frame)
        self._settle()


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _work_of(optimizer: Any) -> Hashable:
    """The same for an optimizer that replaces this one."""
    groups = attributes(optimizer).get("param_groups")
    tensors = groups[0].get("params") if type(groups) is list and groups and type(groups[0]) is dict else None
    return (id(type(optimizer)), id(tensors[0]), len(tensors)) if type(tensors) is list and tensors else id(optimizer)
