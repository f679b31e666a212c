"""Runs the cases live to make their recordings, and writes what detection says of each to answers.json.

record.py                 every case that this environment can run
record.py -k re_cache     arguments go to pytest
record.py --answers       only judge the recordings again, after a change to detection that was meant
"""

import json
import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(TESTS))

from known_cases import RECORD_VARIABLE, RECORDINGS  # noqa: E402

from leakmagic.detect import recording  # noqa: E402
from leakmagic.detect.verdict import decide  # noqa: E402

ANSWERS = Path(__file__).with_name("answers.json")


def answer(name):
    """Return the verdict of a recording, the bytes per run that it rests on, and where the most of them are."""
    decision = decide(recording.load(RECORDINGS / f"{name}.json.xz"))
    size = round(sum(growth.bytes_per_run for growth in decision.growths))
    largest = max(decision.growths, key=lambda growth: growth.bytes_per_run, default=None)
    where = largest and (largest.root or largest.source or largest.place).name
    return [decision.verdict, size, where]


def main(arguments):
    status = 0
    if arguments != ["--answers"]:
        command = [sys.executable, "-m", "pytest", "-q", "-n", "2", TESTS / "live" / "test_cases.py", *arguments]
        status = subprocess.run(command, env={**os.environ, RECORD_VARIABLE: "1"}).returncode
    names = sorted(path.name.removesuffix(".json.xz") for path in RECORDINGS.iterdir())
    rows = (f"{json.dumps(name)}: {json.dumps(answer(name), ensure_ascii=False)}" for name in names)
    ANSWERS.write_text("{\n" + ",\n".join(rows) + "\n}\n", "utf-8")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
