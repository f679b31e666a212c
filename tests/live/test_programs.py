"""Seeded programs, built from a root, a container, a payload and a schedule, and their healthy twins."""

import json
import subprocess
import sys

import programs
import pytest
from support import TIMEOUT

SEEDS, BATCH = 36, 9


@pytest.mark.parametrize(("first", "runs"), [*((first, "20") for first in range(0, SEEDS, BATCH)), (0, "follow")])
def test_verdict_holder_line_and_bytes_are_right_and_one_cause_is_one_finding(first, runs):
    command = [sys.executable, programs.__file__, str(first), str(first + BATCH), runs]

    faults = json.loads(subprocess.check_output(command, timeout=TIMEOUT))

    assert faults == [], "\n\n".join(faults)


def test_the_seeds_use_every_root_and_container():
    made = [programs.Program.of(seed) for seed in range(SEEDS)]

    assert {one.root for one in made} == set(programs.ROOTS)
    assert {one.container for one in made} == set(programs.CONTAINERS)
