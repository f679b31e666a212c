"""`leakmagic run` and `leakmagic show`, as processes of their own."""

import os
import py_compile
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import zipapp
from importlib.metadata import version
from pathlib import Path

import pytest
from support import ROOT, TIMEOUT, needs_torch, without_faults

import leakmagic

PYTHON = [sys.executable]
COMMAND = [shutil.which("leakmagic", path=Path(sys.executable).parent)]
MODULE = [sys.executable, "-m", "leakmagic"]
SAVED = ROOT / "tests" / "reports" / "format1_graph.json"

SURROUNDINGS = """
import atexit, os, pickle, sys
class Own: pass
print(sys.argv, sys.path, sys.stdin.read(), sorted(globals()), type(__builtins__), type(__loader__))
print(__name__, __file__, __cached__, __package__, __spec__ and __spec__.name, sys._getframe().f_code.co_filename)
print({"IPython", "torch"} & set(sys.modules))
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))), vars(sys.modules["__main__"]) is globals()))
"""

SERVICE = """
import sys, simulated_clock
kept = []
def handle():
    reply = bytes(50_000)
    if "leak" in sys.argv:
        kept.append(reply)
def serve(requests=150):
    for _ in range(requests):
        handle()
        simulated_clock.sleep(0.005)
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def write(name, source):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(source), "utf-8")


def call(*command, **options):
    return subprocess.run(command, input="typed", capture_output=True, text=True, timeout=TIMEOUT, **options)


def same_as_python(*arguments, launcher=COMMAND, reports=1):
    """The status, the output, and what precedes the report on stderr. Gives Python's run."""
    plain, followed = call(*PYTHON, *arguments), call(*launcher, "run", *arguments)
    before, *said = followed.stderr.split("\nleakmagic: ")
    assert (followed.returncode, followed.stdout, before) == (plain.returncode, plain.stdout, plain.stderr)
    assert len(without_faults(said)) == reports, followed.stderr
    return plain


def saved(name="report.json"):
    return without_faults(leakmagic.load(name))


@pytest.mark.versions
@pytest.mark.parametrize(
    ("launcher", "script"),
    [
        (COMMAND, "jobs/train.py"),
        (MODULE, "jobs/train.py"),
        (COMMAND, "link.py"),
        (COMMAND, "compiled.pyc"),
        (COMMAND, "-m jobs.train"),
        (MODULE, "-m jobs"),
        (COMMAND, "jobs"),
        (COMMAND, "jobs.zip"),
    ],
)
def test_script_sees_what_python_shows_it(launcher, script):
    write("jobs/__init__.py", "import sys; print(sys.argv)")
    write("jobs/__main__.py", SURROUNDINGS)
    write("jobs/train.py", SURROUNDINGS)
    Path("link.py").symlink_to("jobs/train.py")
    py_compile.compile("jobs/train.py", "compiled.pyc")
    zipapp.create_archive("jobs", "jobs.zip")

    plain = same_as_python(*script.split(), "--fail", "-m", "--", "--help", "a b", launcher=launcher)

    assert plain.stdout.endswith("<class '__main__.Own'> True\n")


def test_source_is_read_in_its_own_encoding():
    Path("train.py").write_bytes("# coding: latin-1\nprint(ascii('é'))".encode("latin-1"))

    assert same_as_python("train.py").stdout == "'\\xe9'\n"


LATE_THREAD = """
import concurrent.futures, threading
pool = concurrent.futures.ThreadPoolExecutor()
pool.submit(int)
threading.Thread(target=lambda: threading.main_thread().join() or print("late")).start()
"""


@pytest.mark.versions
@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("sys.exit()", 0),
        ("sys.exit(3)", 3),
        ("sys.exit('no data')", 1),
        ("def train():\n    raise ValueError('bad batch') from KeyError(1)\ntrain()", 1),
        ("sys.excepthook = lambda cls, error, entry: print(cls, entry.tb_lineno, entry.tb_next)\n1 / 0", 1),
        ("sys.excepthook = lambda *_: sys.exit(7)\n1 / 0", 7),
        (
            "signal.signal(signal.SIGINT, signal.default_int_handler); signal.raise_signal(signal.SIGINT)",
            -signal.SIGINT,
        ),
        ("signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))\nsignal.raise_signal(signal.SIGTERM)", 5),
        (LATE_THREAD + "1 / 0", 1),
        ("if not os.fork():\n    sys.exit(4)\nprint(os.wait()[1])", 0),
        ("sys.stderr.close()", 0),
        ("sys.stderr = sys.stdout", 0),
    ],
)
def test_script_ends_as_under_python_and_is_reported_once(source, status, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "ignore:This process")  # of a fork, if it has threads
    write(
        "train.py", f"import atexit, os, signal, sys\natexit.register(lambda: print(sys.excepthook.__name__))\n{source}"
    )

    assert same_as_python("train.py").returncode == status


@pytest.mark.mechanism
@pytest.mark.parametrize(
    ("source", "status"), [("def train(:", 1), ("import signal\nsignal.raise_signal(signal.SIGTERM)", -signal.SIGTERM)]
)
def test_script_that_does_not_compile_or_is_terminated_prints_no_report(source, status):
    write("train.py", source)

    assert same_as_python("train.py", reports=0).returncode == status


@pytest.mark.mechanism
@pytest.mark.parametrize("launcher", [COMMAND, MODULE])
def test_users_modules_and_ours_may_share_names(launcher):
    for name in ("json", "html", "random", "graphviz", "psutil", "argparse", "dataclasses"):
        write(f"{name}.py", "print('the user has', __name__)")
    write("train.py", "import json, html, graphviz")

    assert same_as_python("train.py", launcher=launcher).stdout.count("the user has") == 3


@pytest.mark.mechanism
def test_spawned_process_shares_the_scripts_functions_and_classes():
    source = """
        import multiprocessing
        class Answer(int): pass
        def double(number):
            return Answer(2 * number)
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [21]))
    """
    write("train.py", source)

    assert same_as_python("train.py").stdout == "[42]\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run", "give a SCRIPT"),
        ("run absent.py", "absent.py"),
        ("run -m absent", "No module named absent"),
        ("run .", "can't find '__main__'"),
        ("run --step 1+ train.py", "1+"),
        ("run --max-bytes lots train.py", "'lots'"),
        ("run --export absent/report.html -m package.train", "does not exist"),
        ("run --export report.txt train.py", "'.txt'"),
        ("run --epochs train.py", "--epochs"),
        ("show absent.json", "absent.json"),
        ("show train.py", "not a leakmagic report"),
        ("show saved.json --export report.txt", "'.txt'"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, cause):
    for name in ("train.py", "package/__init__.py", "package/train.py"):
        write(name, "print('started')")
    shutil.copy(SAVED, "saved.json")

    done = call(*COMMAND, *arguments.split())

    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr.splitlines()[-1].partition(": error: ")[2]


def test_help_and_version():
    flags = set(re.findall(r"^  (-[\w-]+)", call(*MODULE, "run", "--help").stdout, re.MULTILINE))

    assert flags == {"-h", "-m", "--step", "--ignore", "--export", "--fail", "--max-bytes", "--peak"}
    assert call(*MODULE, "--help").stdout.startswith("usage: leakmagic ")
    assert call(*COMMAND, "--version").stdout == f"leakmagic {version('leakmagic')}\n"


@pytest.mark.mechanism
def test_show_prints_and_converts():
    done = call(*COMMAND, "show", SAVED, "--export", "report.json", "--export", "report.html")
    in_ascii = call(*COMMAND, "show", SAVED, env={**os.environ, "PYTHONIOENCODING": "ascii"})

    assert (done.returncode, done.stdout) == (0, f"{saved(SAVED)!r}\n")
    assert saved() == saved(SAVED)
    assert Path("report.html").read_text("utf-8").lower().startswith("<!doctype html")
    assert in_ascii.stdout == done.stdout.encode("ascii", "backslashreplace").decode()


@pytest.mark.mechanism
@pytest.mark.parametrize(
    ("arguments", "ending", "verdict", "status"),
    [
        ("--fail service.py", "", "clean", 0),
        ("service.py leak", "", "leak", 0),
        ("--fail service.py leak", "sys.exit(0)", "leak", 1),
        ("--fail service.py leak", "sys.exit(3)", "leak", 3),
        ("--fail --max-bytes 60kB service.py leak", "", "leak", 0),
        ("--fail --ignore kept service.py leak", "", "clean", 0),
    ],
)
def test_verdict_and_exit_status(arguments, ending, verdict, status):
    write("service.py", f"{SERVICE}serve()\n{ending}")

    done = call(*COMMAND, "run", "--step", "handle", "--export", "report.json", *arguments.split())

    assert (saved().verdict, saved().executions, done.returncode) == (verdict, 150, status), done.stderr
    assert done.stderr.endswith(f"\nleakmagic: {saved()!r}\n")


def test_thread_is_followed_after_the_main_code_ends():
    last = "threading.Thread(target=lambda: threading.main_thread().join() or serve()).start()"
    write("service.py", f"{SERVICE}import threading\n{last}")

    call(*COMMAND, "run", "--step", "handle", "--export", "report.json", "service.py", "leak")

    assert (saved().verdict, saved().executions, saved().findings[0].path) == ("leak", 150, "kept[-1]")
    assert "kept.append(reply)" in repr(saved())


@pytest.mark.mechanism
@pytest.mark.parametrize(("word", "verdict"), [("leak", "leak"), ("healthy", "clean")])
def test_killed_job_leaves_its_report(word, verdict):
    write("service.py", f"{SERVICE}import signal\nserve(1000)\nsignal.raise_signal(signal.SIGKILL)")
    command = [*COMMAND, "run", "--step", "handle", "--export", "report{pid}.json", "service.py", word]

    with subprocess.Popen(command) as job:
        report = Path(f"report{job.pid}.json")

    assert (job.returncode, saved(report).verdict) == (-signal.SIGKILL, verdict)


TRAINING = """
import os, sys, torch
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset

def train(model, is_leaking, **workers):
    optimizer, history = torch.optim.SGD(model.parameters(), 0.01), []
    for (batch,) in DataLoader(TensorDataset(torch.randn(150 * 128, 64)), 128, **workers):
        optimizer.zero_grad()
        out = model(batch)
        out.square().mean().backward()
        optimizer.step()
        if is_leaking:
            history.append(out)

if __name__ == "__main__" and "RANK" in os.environ:
    distributed.init_process_group("gloo")
    train(nn.parallel.DistributedDataParallel(nn.Linear(64, 64)), distributed.get_rank() == 1)
    distributed.destroy_process_group()
elif __name__ == "__main__":
    train(nn.Linear(64, 64), sys.argv[2] == "leak", num_workers=1, multiprocessing_context=sys.argv[1])
"""


def assert_is_the_planted_leak(report):
    assert (report.verdict, report.executions) == ("leak", 150), report
    assert report.findings[0].path.startswith("train() → local 'history'")
    assert "history.append(out)" in repr(report)


@needs_torch("2.0")
def test_each_rank_reports_for_itself():
    write("train.py", TRAINING)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [*PYTHON, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    job = ["-m", "leakmagic", "run", "--export", "r{rank}.json", "train.py"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    done = call(*torchrun, f"--master_port={port}", *job, env=environment)

    assert done.returncode == 0, done.stderr
    assert (saved("r0.json").verdict, saved("r0.json").executions) == ("clean", 150), done.stderr
    assert_is_the_planted_leak(saved("r1.json"))
    for rank in (0, 1):
        assert f"\nleakmagic, rank {rank}: {saved(f'r{rank}.json')!r}\n" in done.stderr


@needs_torch
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_workers_are_left_alone(start):
    write("train.py", TRAINING)

    for word in ("healthy", "leak"):
        done = call(*COMMAND, "run", "--export", word + "{pid}.json", "train.py", start, word)
        assert done.returncode == 0, done.stderr

    healthy, leaking = map(saved, sorted(Path().glob("*.json")))
    assert (healthy.verdict, healthy.executions) == ("clean", 150), healthy
    assert_is_the_planted_leak(leaking)
