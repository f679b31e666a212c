"""Runs a program's step: in a plain loop, or under a check if the test asks for one."""

import os
import sys

import leakmagic

TIMES = 30


def repeat(step):
    if way := os.environ.get("CHECK"):
        print(leakmagic.check(step, runs=TIMES - 2, peak=way == "peak"), file=sys.stderr)
    else:
        for _ in range(TIMES):
            step()
