"""The simulated clock and the report invariants reach every process of a test, and disturb none."""

import subprocess
import sys

import pytest
import report_invariants
from support import ROOT, TIMEOUT, run_script

pytestmark = pytest.mark.mechanism

READS_THE_CLOCK = """
import simulated_clock
from leakmagic.heap.snapshot import Heap
from leakmagic.heap.reader import Reader
from leakmagic.runtime import clock
from leakmagic.runtime.faults import Faults

def seconds(read, action):
    started = read()
    action()
    return round(read() - started, 6)

def take_snapshot():
    Heap(Reader(list, Faults())).look(list, id, room=2**40)

now, busy = clock.system
assert (seconds(now, int), seconds(busy, int), seconds(now, take_snapshot)) == (0.002, 0.00001, 0.102)
assert [seconds(read, lambda: simulated_clock.sleep(5)) for read in (now, busy)] == [5.002, 0.00001]
assert [seconds(read, lambda: simulated_clock.work(5)) for read in (now, busy)] == [5.002, 5.00001]
"""
HAS_THE_REAL_CLOCK = """
from leakmagic.runtime import clock
assert clock.system.now is clock.time.perf_counter
"""
# As if one of leakmagic's modules had made the report.
MAKES_A_BAD_REPORT = """
import leakmagic
exec("Report('leak', 5, 1, {'cpu': 1}, ())", {"Report": leakmagic.Report, "__name__": "leakmagic.engine"})
"""
VIOLATION = "the verdict is leak, with no finding (made in leakmagic.engine)"


def run_pytest(folder, source, *options):
    (folder / "test_it.py").write_text(f"def test_it():\n    exec({source!r}, {{}})")
    command = [sys.executable, "-m", "pytest", "test_it.py", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT)


@pytest.fixture(params=["here", "kernel", "script", "leakmagic run"])
def run(request, tmp_path):
    """Runs code in one of the sorts of process that tests use."""

    def with_the_command(source):
        (tmp_path / "job.py").write_text(source)
        subprocess.run([sys.executable, "-m", "leakmagic", "run", "job.py"], cwd=tmp_path, check=True, timeout=TIMEOUT)

    if request.param == "kernel":
        return request.getfixturevalue("kernel").ok
    if request.param == "script":
        return lambda source: run_script(tmp_path, source)
    return with_the_command if request.param == "leakmagic run" else lambda source: exec(source, {})


def test_process_has_the_simulated_clock_and_checks_its_reports(run):
    run(READS_THE_CLOCK + MAKES_A_BAD_REPORT)

    assert report_invariants.take_logged() == [VIOLATION]


@pytest.mark.real_clock
def test_marker_gives_a_process_the_real_clock(run):
    run(HAS_THE_REAL_CLOCK)


def test_pytest_that_a_test_starts_is_instrumented_too(tmp_path):
    done = run_pytest(tmp_path, READS_THE_CLOCK + MAKES_A_BAD_REPORT)

    assert done.returncode == 0, done.stdout
    assert report_invariants.take_logged() == [VIOLATION]


def test_violation_fails_a_test_in_which_nothing_was_raised(tmp_path):
    done = run_pytest(tmp_path, MAKES_A_BAD_REPORT, "-c", ROOT / "pyproject.toml", "-p", "conftest")

    assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout + done.stderr
    assert f"A report broke an invariant:\n{VIOLATION}" in done.stdout


def test_reports_of_a_check_and_of_a_followed_job_are_checked(tmp_path):
    code = """
    import leakmagic, report_invariants
    report_invariants.violations = lambda report: [f"{report.verdict} by {report._run_unit}"]
    kept = []
    leakmagic.check(lambda: kept.append(bytes(5000)), runs=8)
    with leakmagic.follow() as job:
        for _ in range(60):
            job.tick()
            kept.append(bytes(5000))
    """
    run_script(tmp_path, code)

    seen = {line.partition(" (")[0] for line in report_invariants.take_logged()}
    assert seen >= {"leak by execution", "leak by step"}


def test_instruments_keep_no_memory_and_leave_no_garbage(tmp_path):
    code = f"""
    import dataclasses, gc, sys, simulated_clock, leakmagic
    from leakmagic.runtime import clock
    report = leakmagic.load({str(ROOT / "tests" / "reports" / "format1_native.json")!r})
    remake = eval("lambda: replace(report)", dict(replace=dataclasses.replace, report=report, __name__="leakmagic.x"))

    def blocks_after(rounds):
        gc.disable()
        for _ in range(rounds):
            remake(), clock.system.now(), clock.system.busy(), simulated_clock.work(1)
        garbage = gc.collect()
        return sys.getallocatedblocks(), garbage

    blocks_after(50)
    (before, _), (after, garbage) = blocks_after(1), blocks_after(300)
    assert after - before < 30 and not garbage, (after - before, garbage)
    """
    run_script(tmp_path, code)


def test_process_that_does_not_import_leakmagic_is_left_without_it(tmp_path):
    assert run_script(tmp_path, "import sys; print({'leakmagic', 'json', 'numpy'} & set(sys.modules))") == "set()\n"
