"""Autograd's threads, one for each device, on which a backward pass calls its hooks.

C++ starts them, so `threading.settrace` does not reach them. `set_multithreading_enabled(False)` would bring the hooks
to us, but it changes the order in which gradients are summed, and with it the results.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from leakmagic.libraries.torch.tensors import REFUSALS
from leakmagic.runtime.classes import attributes
from leakmagic.runtime.faults import Tolerating


def visit(torch: Any, devices: Iterable[str], errand: Callable[[], None]) -> None:
    """Run `errand` on each device's thread, as the hook of an empty tensor. That takes no memory and makes no node."""
    caller = threading.get_ident()

    def hook(gradient: object) -> None:
        if threading.get_ident() != caller:
            errand()

    for device in devices:
        with Tolerating(*REFUSALS):
            if _is_idle(torch):
                leaf = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
                leaf.register_hook(hook)
                gradient = torch.empty(0, dtype=torch.float32, device=device)
                engine = torch.autograd.Variable._execution_engine  # given a gradient, `grad` would import sympy
                engine.run_backward((leaf,), (gradient,), False, False, (leaf,), True, accumulate_grad=False)


def _is_idle(torch: Any) -> bool:
    """Return whether no backward pass is running, and nothing would record ours."""
    core, compiler = torch._C, attributes(sys.modules.get("torch._dynamo.compiled_autograd"))
    return not (
        core._current_graph_task_id() != -1
        or core._is_tracing()
        or compiler.get("compiled_autograd_enabled")
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
