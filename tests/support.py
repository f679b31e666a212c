"""What many tests share: a real kernel, a fresh interpreter, and a few helpers."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import simulated_clock
from jupyter_client import BlockingKernelClient
from packaging.version import Version

import leakmagic

ROOT = Path(__file__).resolve().parent.parent
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
TIMEOUT = 900
"""Seconds after which a test is taken to hang. No test comes near it on a slow machine."""
needs_torch = pytest.mark.torch
"""Its argument, if any, is a release below which the test is skipped."""
SHOWS_SAVED = "2.7"


def has_torch(release="0"):
    return bool(find_spec("torch")) and Version(version("torch")).release >= Version(release).release


def needed(found, what):
    """Return `found`. If that is false, skip the test, or fail it in CI, which must have everything."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


def wait_until(condition):
    """Return the first true value of `condition()`, which another process brings about."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


MODEL = """
import torch
from torch import nn
torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
def get_loss():
    return nn.functional.cross_entropy(model(torch.randn(128, 64)), torch.randint(10, (128,)))
"""


def without_colour(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def without_faults(report):
    assert "itself failed" not in str(report), str(report)
    return report


@dataclass
class Result:
    error: str | None = None
    traceback: str = ""
    stdout: str = ""
    stderr: str = ""
    displays: list = field(default_factory=list)
    updates: list = field(default_factory=list)

    def add(self, message):
        content = message["content"]
        match message["msg_type"]:
            case "stream":
                setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
            case "display_data" | "execute_result":
                self.displays.append(content["data"])
            case "update_display_data":
                self.updates.append(content["data"])
            case "error":
                self.traceback += without_colour("\n".join(content["traceback"]))


@cache
def launcher(*modules):
    """Importing takes most of a kernel's start, so kernels are forked from a process that has done it."""
    command = [
        sys.executable,
        Path(__file__).with_name("launcher.py"),
        "ipywidgets",
        "leakmagic.frontends.ipython.magic",
        *modules,
    ]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


class Kernel:
    def __init__(self, folder, imported=()):
        self.folder = folder
        # Kernels that start side by side can pick the same port. A socket's path must be short, unlike `folder`.
        self._sockets = tempfile.TemporaryDirectory()
        self.client = BlockingKernelClient(
            connection_file=str(folder / "kernel.json"), transport="ipc", ip=f"{self._sockets.name}/kernel"
        )
        self.client.write_connection_file()
        print("real" if simulated_clock.is_real() else "simulated", folder, file=launcher(*imported).stdin, flush=True)
        self._pid = int(launcher(*imported).stdout.readline())
        self.client.start_channels(hb=False)
        self.client.wait_for_ready(TIMEOUT)
        self.ok("%load_ext leakmagic")

    def run(self, code, on_output=None):
        result = Result()

        def hook(message):
            result.add(message)
            if on_output:
                on_output(result)

        reply = self.client.execute_interactive(code, timeout=TIMEOUT, output_hook=hook, stop_on_error=False)
        result.error = reply["content"].get("ename")
        return result

    def ok(self, code):
        result = self.run(code)
        assert result.error is None, result.traceback + result.stderr
        return result

    def check(self, cell, options=""):
        self.ok(f"%%leakcheck {options} -q --export report.json\n{cell}")
        return without_faults(leakmagic.load(self.folder / "report.json"))

    def interrupt(self):
        os.kill(self._pid, signal.SIGINT)

    def close(self):
        self.client.stop_channels()
        os.killpg(self._pid, signal.SIGKILL)
        self._sockets.cleanup()


def run_script(folder, source, **environment):
    """In a process of its own, where it may crash. Returns what it printed."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def write_notebook(path, sources):
    """Write a notebook with these cells. nbformat would triple this process's heap, and so the time of each check."""
    empty = {"cell_type": "code", "execution_count": None, "metadata": {}, "outputs": []}
    cells = [{**empty, "id": f"cell-{index}", "source": source.strip()} for index, source in enumerate(sources)]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    path.write_text(json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}), "utf-8")
