"""Each program in `programs/` prints the same under leakmagic as under `python`.

A program's comments may say what it `needs`, a pattern for the `ways` to run it, and what our report `says`. By default
that is a leak, which shows that we did take snapshots.
"""

import os
import re
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import TIMEOUT, needed, needs_torch

FOLDER = Path(__file__).with_name("programs")
RUN = ["-m", "leakmagic", "run", "--step", "step"]
WAYS = {
    "followed": (RUN, ""),
    "followed-peak": ([*RUN, "--peak"], ""),
    "checked": ([], "1"),
    "checked-peak": ([], "peak"),
}
pytestmark = [pytest.mark.versions, pytest.mark.skipif(sys.platform != "linux", reason="they fork, and read /proc")]


def comment(program, name, default=""):
    found = re.search(rf"(?m)^# {name}: (.*)", program.read_text("utf-8"))
    return found[1] if found else default


def runs():
    for program in sorted(set(FOLDER.glob("*.py")) - {FOLDER / "repeating.py"}):
        marks = [pytest.mark.xdist_group(program.stem)]
        if comment(program, "needs") == "torch":
            marks.append(needs_torch("2.1"))
        for way in WAYS:
            if re.search(comment(program, "ways"), way):
                yield pytest.param(program, way, id=f"{program.stem}-{way}", marks=marks)


@cache
def run(program, way=None):
    words, check = WAYS.get(way, ([], ""))
    command, environment = [sys.executable, *words, program], {**os.environ, "CHECK": check}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT)


@pytest.mark.parametrize(("program", "way"), list(runs()))
def test_program_does_what_it_does_under_python(program, way):
    if package := comment(program, "needs"):
        needed(find_spec(package), package)

    plain, ours = run(program), run(program, way)

    assert (plain.returncode, bool(plain.stdout)) == (0, True), plain.stderr
    assert (ours.returncode, ours.stdout) == (0, plain.stdout), ours.stderr
    assert re.search(comment(program, "says", r"(?m)^(leakmagic: )?LEAK"), ours.stderr), ours.stderr
    assert "Exception ignored" not in ours.stderr
