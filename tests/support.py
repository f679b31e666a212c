"""A real kernel, and a fresh interpreter, for the tests that need one."""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

import leakmagic

ROOT = Path(__file__).resolve().parent.parent
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
TIMEOUT = 900
needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="needs torch")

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


class Kernel:
    def __init__(self, folder):
        self.folder = folder
        # Kernels that start side by side can pick the same port. A socket's path must be short, unlike `folder`.
        self._sockets = tempfile.TemporaryDirectory()
        self.manager = KernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            connection_file=str(folder / "kernel.json"),
            **({"transport": "ipc", "ip": f"{self._sockets.name}/kernel"} if os.name == "posix" else {}),
        )
        environment = {**os.environ, "IPYTHONDIR": str(folder), "OMP_NUM_THREADS": "1"}
        self.manager.start_kernel(cwd=folder, env=environment, stderr=subprocess.DEVNULL)
        self.client = self.manager.client()
        self.client.start_channels()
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
        return leakmagic.load(self.folder / "report.json")

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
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
