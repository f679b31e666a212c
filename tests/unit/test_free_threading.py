"""A free-threaded Python is refused, with the cause."""

import runpy
import sys
import sysconfig

import pytest
from support import ROOT


def test_import_names_the_cause(monkeypatch):
    monkeypatch.setattr(sys, "version", "3.14.0 free-threading build (main)")

    with pytest.raises(ImportError, match="does not work on a free-threaded Python"):
        runpy.run_path(ROOT / "leakmagic" / "__init__.py")


def test_install_names_the_cause(monkeypatch):
    pytest.importorskip("setuptools")
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)

    with pytest.raises(SystemExit, match="does not work on a free-threaded Python"):
        runpy.run_path(ROOT / "setup.py")
