"""Imports what a kernel needs once, then forks a real kernel for each line of input, and prints its pid.

A line has the kernel's clock, "real" or "simulated", and its folder.
"""

import importlib
import os
import signal
import sys

import simulated_clock
from ipykernel.kernelapp import IPKernelApp


def serve():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, flush=True)
        else:
            return line.rstrip("\n").split(" ", 1)
    sys.exit()


for name in sys.argv[1:]:
    importlib.import_module(name)
(clock, folder), launcher = serve(), os.getppid()
simulated_clock.reset(real=clock == "real")
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
os.setsid()
nowhere = os.open(os.devnull, os.O_RDWR)
for descriptor in range(3):
    os.dup2(nowhere, descriptor)
os.chdir(folder)
os.environ["IPYTHONDIR"] = folder
sys.path[0] = ""
IPKernelApp.launch_instance(["-f", "kernel.json"], parent_handle=launcher)
