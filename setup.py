"""What depends on the machine that builds: the C walk, and pygraphviz."""

from packaging.tags import sys_tags
from setuptools import Extension, setup

# The floors are low so that installing upgrades nothing in the environment that has the leak.
DEPENDENCIES = ["graphviz>=0.20", "ipython>=7.34", "ipywidgets>=7.7", "numpy>=1.23", "objgraph>=3.5", "psutil>=5.9"]
# These wheels have Graphviz inside. Elsewhere pip would build the source, and fail without Graphviz's headers, so there
# we draw with the system's dot. No environment marker can tell musl or an old glibc from any other Linux.
PYGRAPHVIZ = "pygraphviz>=2"
PYGRAPHVIZ_PLATFORMS = {
    "macosx_11_0_arm64",
    "macosx_11_0_x86_64",
    "manylinux_2_28_aarch64",
    "manylinux_2_28_x86_64",
    "win_amd64",
}
has_wheel = any(tag.abi == "abi3" and tag.platform in PYGRAPHVIZ_PLATFORMS for tag in sys_tags())

setup(
    install_requires=DEPENDENCIES + [PYGRAPHVIZ] * has_wheel,
    # Without a compiler, the same walk in Python takes its place.
    ext_modules=[Extension("leakmagic.heap._walk", ["leakmagic/heap/_walk.c"], py_limited_api=True, optional=True)],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
