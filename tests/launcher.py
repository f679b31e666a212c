"""Imports what a kernel needs once, then forks a real kernel for each line of input: a folder. Prints its pid."""

import importlib
import os
import signal
import sys

from ipykernel.kernelapp import IPKernelApp


def serve():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, flush=True)
        else:
            return line.rstrip("\n")
    sys.exit()


for name in sys.argv[1:]:
    importlib.import_module(name)
folder, launcher = serve(), os.getppid()
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
os.setsid()
nowhere = os.open(os.devnull, os.O_RDWR)
for descriptor in range(3):
    os.dup2(nowhere, descriptor)
os.chdir(folder)
os.environ["IPYTHONDIR"] = folder
sys.path[0] = ""
IPKernelApp.launch_instance(["-f", "kernel.json"], parent_handle=launcher)
