import contextlib
import gc
import os
import sys
import tempfile
import textwrap

import instruments
import pytest
import report_invariants
import simulated_clock
from IPython.core.interactiveshell import InteractiveShell
from support import ROOT, Kernel, has_torch, without_faults
from traitlets.config import Config


def pytest_configure(config):
    """Instruments this process, and every Python that it starts."""
    descriptor, log = tempfile.mkstemp(prefix="leakmagic-violations-")
    os.close(descriptor)
    config.add_cleanup(lambda: os.remove(log))
    os.environ[report_invariants.LOG_VARIABLE] = log
    folders = [str(ROOT / "tests" / "startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ["PYTEST_PLUGINS"] = "instruments"
    instruments.install()


def pytest_itemcollected(item):
    """Marks each test with its level, which is the folder that it is in."""
    if item.path.is_relative_to(ROOT / "tests"):
        item.add_marker(item.path.relative_to(ROOT / "tests").parts[0])


def pytest_collection_modifyitems(items):
    """Puts last what changes a worker for good.

    Importing torch doubles the heap, and with it the time of every later check. On torch 2.1, compiling takes the
    hooks off every optimizer.
    """
    items.sort(key=lambda item: [bool(item.get_closest_marker(name)) for name in ("compiles", "torch")])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    simulated_clock.reset(real=bool(item.get_closest_marker("real_clock")))
    for marker in item.iter_markers("torch"):
        if not has_torch(*marker.args):
            pytest.skip(" ".join(["needs torch", *marker.args]))


@pytest.fixture(autouse=True)
def _reports_keep_their_invariants():
    yield
    if violations := report_invariants.take_logged():
        pytest.fail("\n".join(["A report broke an invariant:", *violations]), pytrace=False)


@pytest.fixture
def kernel(tmp_path, request):
    with contextlib.closing(Kernel(tmp_path, ["torch"] * bool(request.node.get_closest_marker("torch")))) as kernel:
        yield kernel


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """A real shell in this process, with the extension loaded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_line_magic("colors", "nocolor")
    shell.run_line_magic("load_ext", "leakmagic")
    yield shell
    shell.run_line_magic("unload_ext", "leakmagic")
    shell.reset(new_session=False)
    InteractiveShell.clear_instance()
    gc.collect()


@pytest.fixture
def check(shell):
    """Runs a set-up cell, then a cell under the magic, and gives the report."""

    def check(setup, cell, options="-n 12"):
        shell.run_cell(textwrap.dedent(setup)).raise_error()
        shell.run_cell(f"%%leakcheck -q -o report {options}\n{textwrap.dedent(cell).strip()}").raise_error()
        return without_faults(shell.user_ns.pop("report"))

    return check
