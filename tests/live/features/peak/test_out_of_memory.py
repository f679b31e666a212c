"""A failed allocation explains itself, and then surfaces as it would have."""

import gc
import json
import subprocess
import sys
import textwrap
import traceback
import weakref

import numpy as np
import pytest
from support import needs_torch, run_script, without_faults

import leakmagic
from leakmagic.counters import headroom
from leakmagic.features.peak import failure

MiB, GiB = 1 << 20, 1 << 30
TOO_MUCH = 1 << 60
WORK = f"""
import numpy as np

def work():
    table = np.ones(1_000_000)
    return table, np.empty({TOO_MUCH}, np.uint8)
"""
LIMIT = """
import psutil, resource
def limit(room):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, resource.RLIM_INFINITY))
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")


@pytest.fixture
def failing(shell):
    """Runs a cell that raises, and gives the error and the report."""

    def failing(setup, cell, options=""):
        shell.run_cell(textwrap.dedent(setup)).raise_error()
        result = shell.run_cell(f"%%leakcheck -q -o report {options}\n{textwrap.dedent(cell).strip()}")
        return result.error_in_exec, shell.user_ns.pop("report")

    return failing


@pytest.mark.parametrize("options", [pytest.param("", marks=pytest.mark.mechanism), "--loop", "--follow"])
def test_report_has_the_size_the_lines_and_the_locals(failing, options):
    error, report = failing(WORK, "for n in range(20):\n    n == 1 and work()", options)

    peak = without_faults(report).peak
    assert isinstance(error, MemoryError)
    assert (peak.requested, peak._error, peak.bytes) == (TOO_MUCH, "MemoryError", None)
    assert (peak.cell_line.line, peak.source_line.line) == (3, 5)
    assert (peak.parts[0].path, peak.parts[0].role) == ("work() → local 'table'", "other")
    assert peak.parts[0].bytes == pytest.approx(8e6, rel=0.01)
    assert "OUT OF MEMORY" in str(report)
    assert list(traceback.walk_tb(error.__traceback__))[-1][0].f_locals["table"].shape == (1_000_000,)


@pytest.mark.parametrize("link", ["from error", "", "from None"])
def test_cause_of_another_error_is_explained(failing, link):
    wrapper = f"def wrapped():\n  try: work()\n  except MemoryError as error: raise ValueError('no') {link}"

    error, report = failing(WORK + wrapper, "wrapped()")

    assert type(error) is ValueError
    assert (report.peak.cell_line.code, report.peak.source_line.line) == ("wrapped()", 5)
    assert report.peak.parts[0].path == "work() → local 'table'"


@pytest.mark.mechanism
def test_other_errors_have_no_peak(failing):
    assert failing("", "raise RuntimeError('out of patience')")[1].peak is None


def test_error_that_was_being_handled_before_the_check_is_not_the_steps(capsys):
    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(ZeroDivisionError):
            leakmagic.check(lambda: 1 / 0)

    assert capsys.readouterr().err == ""


@needs_torch("2.7")
def test_graph_that_the_frames_hold_is_among_the_parts(failing):
    setup = f"""
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(4))
            def forward(self, x):
                for layer in self.layers:
                    x = layer(x).tanh()
                return x + torch.empty({TOO_MUCH // 4})
        model, x = Net(), torch.ones(4096, 64)
    """

    error, report = failing(setup, "model(x).sum().backward()")

    peak = without_faults(report).peak
    assert type(error) is RuntimeError
    assert (peak.requested, peak._error) == (TOO_MUCH, "RuntimeError")
    assert (peak.parts[0].role, peak.parts[0].path, peak.parts[0].bytes) == ("activations", "model.layers[*]", 4 * MiB)


@needs_torch("1.13")
def test_torchs_own_class_is_known(failing):
    _, report = failing("import torch", "raise torch.cuda.OutOfMemoryError('Tried to allocate 2.00 GiB')")

    assert (report.peak.requested, report.peak._error) == (2 * GiB, "OutOfMemoryError")


def follow_once(step):
    with leakmagic.follow() as run:
        step()
    return run


@pytest.mark.parametrize("way", [leakmagic.check, leakmagic.assert_no_leaks, follow_once])
def test_without_a_report_it_goes_to_stderr_and_no_frame_is_kept(way, capsys):
    references = []

    def step():
        table = np.ones(1_000_000)
        references.append(weakref.ref(table))
        return bytearray(TOO_MUCH)

    gc.disable()
    try:
        try:
            way(step)
        except MemoryError:
            assert references[0]() is not None
        assert references[0]() is None
    finally:
        gc.enable()
    printed = capsys.readouterr().err
    assert printed.count("OUT OF MEMORY") == 1
    assert "return bytearray(TOO_MUCH)" in printed
    assert "step() → local 'table'" in printed


def test_snapshot_that_does_not_fit_leaves_the_lines_and_the_size(failing, monkeypatch):
    monkeypatch.setattr(headroom, "host_free", lambda: 1000)

    error, report = failing(WORK, "work()", "--follow")

    assert isinstance(error, MemoryError)
    assert (report.peak.requested, report.peak.source_line.line, report.peak.parts) == (TOO_MUCH, 5, ())
    assert "too little memory left for a snapshot" in str(report)


def test_fault_of_ours_does_not_replace_the_error(failing, monkeypatch):
    monkeypatch.setattr(failure, "alive", lambda names, **options: 1 / 0)

    error, report = failing(WORK, "work()")

    assert isinstance(error, MemoryError)
    assert error.__context__ is None
    assert report.peak.requested == TOO_MUCH
    assert "ZeroDivisionError" in str(report)


@on_linux
def test_script_under_a_real_limit(tmp_path):
    source = """
import numpy as np
def load():
    limit(200_000_000)
    blocks = []
    while True:
        blocks.append(np.zeros(5_000_000))
load()
"""
    (tmp_path / "job.py").write_text(LIMIT + source)

    command = [sys.executable, "-m", "leakmagic", "run", "--export", "report.json", "job.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    peak = json.loads((tmp_path / "report.json").read_text("utf-8"))["peak"]
    assert done.returncode == 1
    assert (done.stderr.count("Traceback"), done.stderr.count("OUT OF MEMORY")) == (1, 1)
    assert (peak["requested"], peak["source_line"]["code"]) == (40_000_000, "blocks.append(np.zeros(5_000_000))")
    assert peak["parts"][0]["path"] == "load() → local 'blocks'[*]"
    assert peak["parts"][0]["bytes"] >= 80_000_000


@on_linux
def test_small_objects_that_fill_a_real_limit_to_the_last_page(tmp_path):
    source = """
import contextlib, io, leakmagic
chain = None
def step():
    global chain
    limit(100_000_000)
    while True:
        chain = (chain, 1.5 * id(chain))
try:
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        leakmagic.check(step)
except MemoryError:
    chain = None
    print(printed.getvalue())
"""

    printed = run_script(tmp_path, LIMIT + source)

    assert printed.startswith("leakmagic: OUT OF MEMORY")  # Python itself may have had no room for the traceback
    assert "too little memory left for a snapshot" in printed
