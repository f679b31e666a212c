"""Draws DOT in a child process, where Graphviz can neither crash the kernel nor disturb its heap."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import lru_cache

_SECONDS = 60
_PNG = {"dpi": "144", "size": "100,100"}
_MISSING = (
    "Diagrams need Graphviz: install your system's graphviz package, or conda-forge's, so that dot is on the PATH; "
    "or pip install pygraphviz, where it has a wheel"
)
# With -c, the working folder comes first on the path, and a user's file there could hide a module.
_FIRST_PATH = sys.path[:]  # so could one beside a script that we have run since
_NO_PYGRAPHVIZ = 86
_BETWEEN = "\n// next\n"  # a comment to dot, which reads one graph after another
_PROGRAM = f"""
import sys
sys.path[:] = sys.argv[2:]
try:
    import pygraphviz
except ImportError:
    sys.exit({_NO_PYGRAPHVIZ})
for dot in sys.stdin.buffer.read().decode().split({_BETWEEN!r}):
    graph = pygraphviz.AGraph(string=dot)
    if sys.argv[1] == "png":
        graph.graph_attr.update({_PNG})
    sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot"))
"""


class DrawingError(RuntimeError):
    """Graphviz gave no picture."""


@lru_cache(maxsize=8)  # a live report is exported again and again
def draw(dot: str, file_format: str) -> bytes:
    """Return the picture of a graph. `file_format` is svg, png or pdf."""
    path = [entry for entry in (*_FIRST_PATH, *sys.path) if type(entry) is str and entry]
    done = _run([sys.executable, "-c", _PROGRAM, file_format, *path], dot)
    if done.returncode == _NO_PYGRAPHVIZ:  # see setup.py
        if not (program := shutil.which("dot")):
            raise DrawingError(_MISSING)
        options = [f"-G{name}={value}" for name, value in _PNG.items() if file_format == "png"]
        done = _run([program, f"-T{file_format}", *options], dot)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        raise DrawingError(f"Graphviz failed: {lines[-1] if lines else f'exit status {done.returncode}'}")
    return done.stdout


def draw_each(dots: Sequence[str]) -> list[str]:
    """Return each graph as SVG. One process draws them all."""
    svgs = draw(_BETWEEN.join(dots), "svg").decode() if dots else ""
    return [f"{svg}</svg>" for svg in svgs.split("</svg>")[:-1]]


def _run(command: list[str], dot: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(command, input=dot.encode(), capture_output=True, timeout=_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise DrawingError(f"Graphviz did not finish the diagram in {_SECONDS} s") from None
    except OSError as error:
        raise DrawingError(f"Graphviz could not be started: {error}") from error
