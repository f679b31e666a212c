"""Situations with a measured answer, each in a fresh kernel. cases/README.md explains the files."""

import contextlib
import os
import re
from collections import Counter
from importlib.metadata import version
from importlib.util import find_spec

import pytest
from known_cases import CASES, FOLDER, LIBRARY_CASES, RECORD_VARIABLE, RECORDINGS, allowed_verdicts, twin_of
from support import SHOWS_SAVED, Kernel, has_torch, needs_torch, without_faults

import leakmagic
from leakmagic.detect import recording
from leakmagic.detect.verdict import decide

# Their rings pass through a saved tensor, so an older torch shows no holder.
THROUGH_SAVED = (
    "torch_create_graph_orphans_leaf",
    "torch_function_saves_view_of_output",
    "torch_pack_hook_returns_live_tensor",
)
# On older releases of torch these, or their twins, do not run or do not have the recorded answer.
SINCE = {
    "core_pullback_unreleased_closure_no_holder": "2.0",
    "core_pullback_unused_closure_in_registry": "2.0",
    "core_pullback_vjp_pullback_keeps_graph": "2.0",
    "core_sparse_bare_csr_matmul": "2.0",
    "peak_adam_state_outweighs_model": "2.0",  # before, zero_grad keeps the gradients, so the peak is lower
    "peak_deep_network_activations": SHOWS_SAVED,
    "torch_backward_hook_create_graph": "2.0",
    "torch_csr_matmul_native_leak": "2.0",
    "torch_csr_parameter_step_native_leak": "2.0",
    "torch_optimizer_in_backward_keeps_model": "2.1",
    "torch_pack_hook_returns_live_tensor": "2.1",
    "torch_running_stat_buffer_keeps_graph": "2.6",  # 2.1 saves twice as much
}
IS_RECORDING = RECORD_VARIABLE in os.environ
# A recording should show what a user's check sees, in as many runs as real time allows it.
pytestmark = [pytest.mark.cases, pytest.mark.real_clock] if IS_RECORDING else pytest.mark.cases
BUGGY_RELEASES = dict(re.findall(r"(?m)^(\S+)==(\S+)", (FOLDER / "libraries" / "requirements.txt").read_text("utf-8")))


def cases(is_wanted):
    wanted = {name: case for name, case in CASES.items() if is_wanted(case)}
    return [
        pytest.param(name, marks=[needs_torch(SINCE.get(name, "0"))] * ("torch" in case["needs"]))
        for name, case in wanted.items()
    ]


def report_of(name, folder):
    """Check a case, or with `.fixed` after its name, its twin. Its recording must give the same verdict."""
    case = twin_of(CASES[name.removesuffix(".fixed")]) if name.endswith(".fixed") else CASES[name]
    if name.removesuffix(".fixed") in LIBRARY_CASES and not all(map(is_buggy_release, BUGGY_RELEASES)):
        pytest.skip("needs an environment with cases/libraries/requirements.txt")
    path = (RECORDINGS if IS_RECORDING else folder) / f"{name}.json.xz"
    report = report_on(case, folder, path)
    assert decide(recording.load(path)).verdict == report.verdict
    return report


def is_buggy_release(package):
    return find_spec(package) and version(package) == BUGGY_RELEASES[package]


def report_on(case, folder, recorded=""):
    if missing := [name for name in case["needs"] if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    imported = ["torch"] * ("torch" in case["needs"])
    if imported and has_torch("2.1") and "optim" in case["setup"] + case["cell"]:
        imported.append("torch._dynamo")  # an optimizer would
    with contextlib.closing(Kernel(folder, imported)) as kernel:
        kernel.ok(f"__import__('os').environ[{recording.VARIABLE!r}] = {str(recorded)!r}\n{case['setup']}")
        result = kernel.run(f"%%leakcheck {case.get('options', '')} -q --export report.json\n{case['cell']}")
    assert result.error == case.get("raises"), result.traceback
    return without_faults(leakmagic.load(folder / "report.json"))


@pytest.mark.parametrize("name", cases(lambda case: case["verdict"] in ("leak", "cycle")))
def test_leak_is_found_and_explained(name, tmp_path):
    case = CASES[name]
    report = report_of(name, tmp_path)

    assert report.verdict == case["verdict"], report
    assert report.bytes_per_run == pytest.approx(case["bytes_per_run"], rel=0.3, abs=1000), report
    assert report.bytes_per_run > 0 or report.findings[0]._resources, report
    first = report.findings[0]
    if name in THROUGH_SAVED and not has_torch(SHOWS_SAVED):
        assert "look for a graph that holds itself" in first.advice, report
        return
    if case["holder"]:
        assert any(re.search(rf"(?<!\w){re.escape(holder)}(?!\w)", first.path) for holder in case["holder"]), report
    lines = [line.code for line in (first.cell_line, first.source_line) if line]
    assert any(part in line for part in case["blame"] for line in lines), report
    if first.fixed_cell:
        after = report_on({**case, "cell": first.fixed_cell}, tmp_path)
        is_small = after.verdict == "leak" and after.bytes_per_run <= case["bytes_per_run"] / 10
        assert is_small or after.verdict in ("clean", "bounded"), after


@pytest.mark.parametrize("name", cases(lambda case: case["verdict"] in ("clean", "bounded")))
def test_healthy_cell_is_not_called_a_leak(name, tmp_path):
    report = report_of(name, tmp_path)

    assert report.verdict in allowed_verdicts(name), report


@pytest.mark.parametrize("name", cases(lambda case: "peak_bytes" in case))
def test_peak_has_its_height_its_line_and_its_largest_role(name, tmp_path):
    case = CASES[name]
    peak = report_on(case, tmp_path).peak

    assert peak.bytes == pytest.approx(case["peak_bytes"], rel=0.3), peak
    lines = [line.code for line in (peak.cell_line, peak.source_line) if line]
    assert any(part in line for part in case["blame"] for line in lines), peak
    roles = sum((Counter({part.role: part.bytes}) for part in peak.parts), Counter())
    assert roles.most_common(1)[0][0] == case["role"], peak


@pytest.mark.parametrize("name", cases(lambda case: "removes" in case))
def test_watch_shows_the_key_that_is_released_too_early(name, tmp_path):
    case = CASES[name]

    for variant, lost in ((name, 1), (f"{name}.fixed", 0)):
        rows = report_of(variant, tmp_path).to_dict()["watches"][0]["lines"]
        assert sum(row["removed"] for row in rows if case["removes"] in row["code"]) == lost


@pytest.mark.parametrize("name", cases(lambda case: "fixed" in case))
def test_fixed_twin_is_not_called_a_leak(name, tmp_path):
    report = report_of(f"{name}.fixed", tmp_path)

    assert report.verdict in allowed_verdicts(f"{name}.fixed"), report
