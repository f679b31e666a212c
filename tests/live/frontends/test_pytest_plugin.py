"""`@pytest.mark.no_leaks`, in pytest sessions of their own."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import ROOT, TIMEOUT, run_script

import leakmagic

PRELUDE = """
import asyncio, logging, sys, unittest, warnings
from unittest import mock
import pytest

pytestmark = pytest.mark.no_leaks(runs=6)

@pytest.fixture
def kept():
    return []
"""

CAPTURED = """
def test_fixture(kept):
    kept.append(bytes(50_000))

def test_output():
    print("x" * 20_000)
    print("x" * 200, file=sys.stderr)
    logging.warning("%s", "x" * 20_000)
    warnings.warn("old", DeprecationWarning)

def test_captured(capsys, caplog, recwarn, monkeypatch):
    test_output()
    monkeypatch.setattr(logging, "patched", bytes(5000), raising=False)
    assert "x" in caplog.text
"""

OTHERS = """
CACHE, CALLS = {}, []

@pytest.fixture
def counted():
    CALLS.append("set up")
    return [0]

@pytest.mark.no_leaks(4, warmup=1)
def test_counted(counted):
    counted[0] += 1
    CALLS[1:] = counted

def test_counted_once():
    assert CALLS == ["set up", 5]

@pytest.mark.no_leaks
def test_defaults(kept):
    kept[:] = [bytes(50_000)]

def test_global():
    CACHE[len(CACHE)] = bytes(50_000)

def test_requested(request):
    request.getfixturevalue("kept").append(bytes(50_000))

@mock.patch("os.getlogin")
def test_decorated(getlogin, kept):
    kept.append(bytes(50_000))

@pytest.mark.parametrize("size", [pytest.param(0, id="healthy"), pytest.param(50_000, id="leaking")])
class TestClass:
    def setup_method(self):
        self.log = []

    def test_method(self, size):
        if size:
            self.log.append(bytes(size))

class Case(unittest.TestCase):
    def setUp(self):
        self.log = []

    def test_case(self):
        self.log.append(bytes(50_000))

    def test_healthy_case(self):
        self.log = [bytes(50_000)]

    def test_failing_case(self):
        self.assertEqual(1, 2)

    @unittest.skip("not today")
    def test_skipped_case(self):
        pass

    async def test_never_awaited(self):
        pass

class AsyncCase(unittest.IsolatedAsyncioTestCase):
    def setUp(self):
        self.log = []

    async def test_async(self):
        await asyncio.sleep(0)
        self.log.append(bytes(50_000))

    async def test_healthy_async(self):
        await asyncio.sleep(0)

@pytest.mark.no_leaks(runs=6, max_bytes="2kB")
@pytest.mark.parametrize("size", [1000, 3000])
def test_budget(kept, size):
    kept.append(bytes(size))

@pytest.mark.no_leaks(runs=6, ignore="kept")
def test_ignored(kept):
    kept.append(bytes(50_000))

def test_failing():
    assert 1 + 1 == 3

def test_unrepeatable(tmp_path):
    (tmp_path / "folder").mkdir()

def test_skipped():
    pytest.skip("not today")

@pytest.mark.xfail(strict=True)
def test_known_leak(kept):
    kept.append(bytes(50_000))

@pytest.mark.no_leaks(run=5)
def test_unknown_argument(): pass

@pytest.mark.no_leaks(runs=2)
def test_few_runs(): pass

@pytest.mark.no_leaks(max_bytes="lots")
def test_bad_size(): pass
"""


def session(folder, source, *options):
    """By test: "passed", or the kind of its outcome and its text. And all that was printed."""
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--junitxml=result.xml", *options]
    env = {**os.environ, "PYTEST_ADDOPTS": ""}  # the outer run's options would change what is printed
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    cases = ElementTree.parse(folder / "result.xml").iter("testcase")
    outcomes = {case.get("name"): f"{case[0].tag}: {case[0].text}" if len(case) else "passed" for case in cases}
    return outcomes, done.stdout + done.stderr


pytestmark = pytest.mark.xdist_group("plugin")  # so that one worker runs the session that they share


@pytest.fixture(scope="module")
def outcomes_and_output(tmp_path_factory):
    return session(tmp_path_factory.mktemp("session"), PRELUDE + CAPTURED + OTHERS)


@pytest.mark.mechanism
def test_leak_fails_with_the_text_report_in_the_authors_names(outcomes_and_output):
    outcomes, _ = outcomes_and_output
    lines = (PRELUDE + CAPTURED + OTHERS).splitlines()

    for name, holder in {
        "test_fixture": "kept",
        "test_global": "CACHE",
        "test_requested": "kept",
        "test_decorated": "kept",
        "test_method[leaking]": "self.log",
        "test_case": "self.log",
        "test_async": "self.log",
        "test_budget[3000]": "kept",
    }.items():
        start = next(number for number, line in enumerate(lines) if f"def {name.partition('[')[0]}(" in line)
        number, line = next((number, line) for number, line in enumerate(lines[start:], start + 1) if "bytes(" in line)
        assert outcomes[name].startswith("failure: LEAK "), outcomes[name]
        assert f"1. {holder} keeps one bytes each run" in outcomes[name]
        assert f"stored by line {number}:  {line.strip()}" in outcomes[name]
    assert [name for name, outcome in outcomes.items() if str(Path(leakmagic.__file__).parent) in outcome] == []


@pytest.mark.mechanism
def test_healthy_ignored_and_budgeted_tests_pass(outcomes_and_output):
    outcomes, _ = outcomes_and_output

    assert {name for name, outcome in outcomes.items() if outcome == "passed"} == {
        "test_output",
        "test_captured",
        "test_counted",
        "test_counted_once",
        "test_defaults",
        "test_method[healthy]",
        "test_healthy_case",
        "test_healthy_async",
        "test_budget[1000]",
        "test_ignored",
    }, outcomes


@pytest.mark.mechanism
def test_bodys_own_outcome_stands(outcomes_and_output):
    outcomes, output = outcomes_and_output

    assert "assert (1 + 1) == 3" in outcomes["test_failing"]
    assert "1 != 2" in outcomes["test_failing_case"]
    assert "FileExistsError" in outcomes["test_unrepeatable"]
    assert output.count("This came in run") == output.count("This came in run 2: no_leaks repeats") == 1
    assert {outcomes[f"test_{name}"].partition(":")[0] for name in ("skipped", "skipped_case", "known_leak")} == {
        "skipped"
    }


@pytest.mark.mechanism
def test_what_cannot_be_checked_is_refused(outcomes_and_output):
    outcomes, _ = outcomes_and_output

    assert outcomes["test_never_awaited"].startswith("failure: no_leaks checked nothing")
    for name, cause in (("unknown_argument", "'run'"), ("few_runs", "at least 3"), ("bad_size", "'lots'")):
        assert outcomes[f"test_{name}"].startswith("error: bad argument to no_leaks(runs=None, ")
        assert cause in outcomes[f"test_{name}"]


@pytest.mark.parametrize("options", [("-n", "2"), ("--capture=sys",)], ids=["xdist", "capture in memory"])
def test_what_pytest_keeps_is_no_leak(tmp_path, options):
    outcomes, output = session(tmp_path, PRELUDE + CAPTURED, *options)

    assert "1. kept keeps one bytes each run" in outcomes.pop("test_fixture")
    assert outcomes == {"test_output": "passed", "test_captured": "passed"}, output


@pytest.mark.mechanism
def test_idle_plugin_imports_nothing_heavy_and_warns_of_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "def test(pytestconfig): assert pytestconfig.pluginmanager.has_plugin('leakmagic')"
    )
    source = """
        import sys, leakmagic, pytest
        status = pytest.main(["-p", "no:hypothesispytest"])
        print(int(status), {"numpy", "psutil", "graphviz", "IPython", "torch"} & set(sys.modules))
    """

    printed = run_script(tmp_path, source)

    assert printed.endswith("\n0 set()\n")
    assert "warning" not in printed


@pytest.mark.mechanism
def test_report_that_was_only_unpickled_shows_and_exports_itself(tmp_path):
    saved = ROOT / "tests" / "reports" / "format1_graph.pickle"
    source = f"""
        import pickle
        report = pickle.load(open({str(saved)!r}, "rb"))
        report.export("report.json")
        print(ascii(repr(report)))
    """
    report = pickle.loads(saved.read_bytes())

    assert run_script(tmp_path, source) == f"{repr(report)!a}\n"
    assert leakmagic.load(tmp_path / "report.json") == report
