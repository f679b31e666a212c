"""The C walk. It is optional: without a compiler, the same walk in Python takes its place."""

from setuptools import Extension, setup

setup(
    ext_modules=[Extension("leakmagic.heap._walk", ["leakmagic/heap/_walk.c"], py_limited_api=True, optional=True)],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
