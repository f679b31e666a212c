"""Functions that are compiled again and again, with torch.compile. JAX's are in test_jax.py."""

import contextvars

from support import needs_torch

from leakmagic.runtime.interpreter import referents


@needs_torch
def test_every_level_of_a_contexts_table_is_known_to_be_filled_by_torchs_compiler():
    from leakmagic.libraries.torch.compiles import _DYNAMO

    context, names = contextvars.Context(), set()
    for number in range(2000):
        context.run(contextvars.ContextVar("patch").set, number)
    level = [context]
    while level := [one for one in referents(*level) if type(one) not in (contextvars.ContextVar, int)]:
        names |= {type(one).__name__ for one in level}

    assert len(names) >= 3
    assert names <= set(_DYNAMO.held)


TORCH = """
import itertools, torch, torch._dynamo
@torch.compile(backend="eager")
def scale(x, label):
    return x * len(label)
x, n, kept = torch.ones(10), itertools.count(), []
compiler = torch._dynamo.convert_frame._compile
"""


@needs_torch("2.6")
def test_torch_recompiles_up_to_its_limit_and_never_because_of_us(kernel):
    kernel.ok(TORCH)

    report = kernel.check("label = str(next(n))\ny = scale(x, label)", "-n 4")

    (finding,) = report.findings
    assert (report.verdict, finding.kind, finding.path) == ("bounded", "cache", "scale"), str(report)
    assert "limit of 8 versions" in finding.summary
    assert finding.cell_line.code == "y = scale(x, label)"
    assert finding.bytes_per_run == report.bytes_per_run > 10_000

    report = kernel.check("kept.append(scale(x, label))", "-n 3")

    assert (report.verdict, [one.path for one in report.findings]) == ("leak", ["kept[-1]"]), str(report)
    kernel.ok("assert torch._dynamo.utils.counters['stats']['unique_graphs'] == 6")
    kernel.ok("assert torch._dynamo.convert_frame._compile is compiler")
