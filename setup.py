"""What depends on the machine that builds: the C walk, pygraphviz and memray."""

import sys
import sysconfig

from packaging.tags import sys_tags
from setuptools import Extension, setup

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit(
        "leakmagic does not work on a free-threaded Python: it reads other threads' objects, which is safe only under "
        "the GIL. Use a regular build of Python."
    )

# The floors are low so that installing upgrades nothing in the environment that has the leak.
DEPENDENCIES = ["graphviz>=0.20", "ipython>=7.34", "ipywidgets>=7.7", "numpy>=1.23", "objgraph>=3.5", "psutil>=5.9"]

# These two are installed only where they have a wheel. Elsewhere pip would build their source, and fail without a
# compiler and headers. No environment marker can tell musl or an old glibc from any other Linux.
# pygraphviz's wheels have Graphviz inside. Without it we draw with the system's dot.
PYGRAPHVIZ_PLATFORMS = {
    "macosx_11_0_arm64",
    "macosx_11_0_x86_64",
    "manylinux_2_28_aarch64",
    "manylinux_2_28_x86_64",
    "win_amd64",
}
# Without memray the host's peak is approximate, and native memory has no C stack.
MEMRAY_PLATFORMS = {
    "macosx_10_15_x86_64",
    "macosx_11_0_arm64",
    "manylinux_2_17_i686",
    "manylinux_2_28_aarch64",
    "manylinux_2_28_x86_64",
    "musllinux_1_2_x86_64",
}
# Only CPython with a GIL takes abi3 wheels.
platforms = {tag.platform for tag in sys_tags() if tag.abi == "abi3"}
if platforms & PYGRAPHVIZ_PLATFORMS:
    DEPENDENCIES.append("pygraphviz>=2")
if platforms & MEMRAY_PLATFORMS:
    # It has a wheel for each Python, whereas ours is also installed on later ones than built it.
    DEPENDENCIES.append("memray>=1.18; python_version < '3.16'")

setup(
    install_requires=DEPENDENCIES,
    # Without a compiler, the same walk in Python takes its place.
    ext_modules=[Extension("leakmagic.heap._walk", ["leakmagic/heap/_walk.c"], py_limited_api=True, optional=True)],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
