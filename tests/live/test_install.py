"""The package as a new user gets it: outside the checkout, with no torch, in a terminal."""

import os
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import Mock

import pexpect
import pytest
from packaging.requirements import Requirement
from packaging.tags import Tag
from support import PNG_SIGNATURE, ROOT, TIMEOUT

pytestmark = pytest.mark.install


def run(*command, cwd=None, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def project(tmp_path):
    copy = tmp_path / "project"
    shutil.copytree(ROOT / "leakmagic", copy / "leakmagic", ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.cfg", "setup.py", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def as_wheel(project):
    run(sys.executable, "-m", "build", "--wheel", cwd=project)
    return next(project.glob("dist/*.whl"))


def as_git_url(project):
    run("git", "init", "--quiet", cwd=project)
    run("git", "add", ".", cwd=project)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Copy", cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize(("package", "compiler"), [(as_wheel, {}), (as_git_url, {"CC": "false"})])
def test_installed_package_finds_a_leak_in_terminal_ipython(project, tmp_path, package, compiler):
    scripts, work = tmp_path / "venv" / "bin", tmp_path / "work"
    work.mkdir()
    run(sys.executable, "-m", "venv", scripts.parent)
    run(scripts / "pip", "install", "--quiet", package(project), env={**os.environ, **compiler})
    environment = {**os.environ, "PATH": "", "IPYTHONDIR": str(tmp_path / "ipython")}
    environment.pop("VIRTUAL_ENV", None)  # IPython would add that environment's packages
    arguments = ["--simple-prompt", "--colors=nocolor", "--no-banner"]
    terminal = pexpect.spawn(
        str(scripts / "ipython"), arguments, cwd=work, env=environment, encoding="utf-8", timeout=120
    )

    def enter(text):
        terminal.sendline(text)
        terminal.expect(r"In \[\d+\]: ")
        return terminal.before

    terminal.expect(r"In \[1\]: ")
    assert "No module named 'torch'" in enter("import torch")
    enter("%load_ext leakmagic")
    enter("kept = []")
    shown = enter(
        "%%leakcheck --export leak.png --export leak.html\n!echo $((6 * 7))nd\nkept.append(bytes(50_000))\n\n"
    )
    peak = enter("%%leakcheck --peak\nlen(bytes(9_000_000))\n\n")
    terminal.close(force=True)

    assert "LEAK  50" in shown
    assert "stored by line 3:  kept.append(bytes(50_000))" in shown
    assert ("installed without a C compiler" in shown) is bool(compiler)
    assert shown.count("42nd") == 1
    assert ("measured by memray" in peak) is (find_spec("memray") is not None)  # we have it if it has a wheel
    assert (work / "leak.png").read_bytes().startswith(PNG_SIGNATURE)


def test_extension_that_the_newest_python_built_keeps_the_references_of_this_one(tmp_path):
    """pip gives one abi3 wheel to every Python, and None is immortal only from 3.12."""
    pythons = runpy.run_path(str(ROOT / "scripts" / "versions.py"))["find_pythons"]()
    if sys.version_info >= (3, 12) or max(pythons, default="") < "3.12":
        pytest.skip("needs to run before Python 3.12, with a later one at hand")
    where = "import sysconfig; print(sysconfig.get_path('include'), end='')"
    headers = subprocess.check_output([pythons[max(pythons)], "-c", where], text=True)
    source = ROOT / "leakmagic" / "heap" / "_walk.c"
    run("cc", "-shared", "-fPIC", "-I", headers, source, "-o", tmp_path / "_walk.abi3.so")

    run(sys.executable, "-c", "import _walk\nfor _ in range(100_000): _walk.Walker().end()", cwd=tmp_path)


@pytest.mark.parametrize(
    ("abi", "platform", "has_memray"),
    [
        ("abi3", "manylinux_2_28_x86_64", True),
        ("abi3", "musllinux_1_2_x86_64", True),
        ("abi3", "macosx_11_0_arm64", True),
        ("abi3", "musllinux_1_2_aarch64", False),
        ("abi3", "manylinux_2_28_ppc64le", False),
        ("abi3", "win_amd64", False),
        ("cp313t", "manylinux_2_28_x86_64", False),
    ],
)
def test_memray_is_required_only_where_it_has_a_wheel(monkeypatch, abi, platform, has_memray):
    arguments = {}
    monkeypatch.setitem(sys.modules, "setuptools", SimpleNamespace(Extension=Mock(), setup=arguments.update))
    monkeypatch.setattr("packaging.tags.sys_tags", lambda: [Tag("cp313", abi, platform)])

    runpy.run_path(str(ROOT / "setup.py"))

    required = [Requirement(line) for line in arguments["install_requires"] if line.startswith("memray")]
    on_pythons = [
        [memray.marker.evaluate({"python_version": version}) for version in ("3.10", "3.15", "3.16")]
        for memray in required
    ]
    assert on_pythons == ([[True, True, False]] if has_memray else [])
