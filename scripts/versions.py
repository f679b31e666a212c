"""Run the version-sensitive tests on the oldest and the newest supported Python, without torch.

The oldest gets the floors of setup.py, the newest the latest releases. A Python that this machine lacks comes from
conda-forge. Arguments choose another Python and IPython, and those after `--` go to pytest:
`scripts/versions.py 3.12 8 -- -k kernel`.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from environments import ENVIRONMENTS, ROOT, create_from_conda_forge, split_arguments, tests_pass

PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14", "3.15")
DEFAULT_PAIRS = (("3.10", "oldest"), ("3.14", "latest"))
# ipykernel is no dependency, so it has no floor. This release is of IPython 7.34's time.
OLD_KERNEL = "ipykernel==6.17.*"
VERSION_SENSITIVE = "unit or replay or mechanism or versions"
NOT_RUNNABLE = "torch or browser or cases or install"


def candidates(version: str) -> Iterator[Path]:
    yield from (Path(folder, f"python{version}") for folder in os.get_exec_path())
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    yield from sorted(pyenv.glob(f"versions/{version}.*/bin/python{version}"))


def is_usable(python: Path) -> bool:
    # A pyenv shim fails unless its version is selected, and Debian's Python may lack ensurepip.
    command = [str(python), "-c", "import ensurepip"]
    return os.access(python, os.X_OK) and subprocess.run(command, capture_output=True).returncode == 0


def find_pythons() -> dict[str, Path]:
    return {version: path for version in PYTHONS if (path := next(filter(is_usable, candidates(version)), None))}


def obtain_python(version: str) -> Path:
    """Return this machine's Python of that version, or else one from conda-forge."""
    if python := next(filter(is_usable, candidates(version)), None):
        return python
    prefix = ENVIRONMENTS / f"python-{version}"
    create_from_conda_forge(prefix, [f"python={version}", "python-gil"])
    return prefix / "bin" / "python"


def read_floors() -> dict[str, str]:
    """Return the oldest release of each dependency that setup.py allows, or that the extra `native` does."""
    native = re.findall(r"(?m)^native = .*", (ROOT / "pyproject.toml").read_text("utf-8"))
    requirements = "\n".join([(ROOT / "setup.py").read_text("utf-8"), *native])
    return dict(re.findall(r'"([\w-]+)>=([\d.]+)[";]', requirements))


def pins(version: str, ipython: str) -> list[str]:
    floors = read_floors()
    if ipython == "latest":
        return []
    if ipython not in ("oldest", floors["ipython"]):
        return [f"ipython=={ipython}.*"]
    if version not in PYTHONS[:2]:
        del floors["numpy"]  # its wheels end at Python 3.11
    return [OLD_KERNEL, *(f"{name}=={floor}.*" for name, floor in floors.items())]


def prepare(python: Path, version: str, ipython: str) -> Path:
    """Make or update the pair's environment, and return its folder of programs."""
    venv = ENVIRONMENTS / f"{version}-ipython-{ipython}"
    subprocess.run([python, "-m", "venv", venv], check=True)
    constraints = venv / "constraints.txt"
    # No release meets `torch<0`: a package that asks for torch fails the install, instead of fetching gigabytes.
    constraints.write_text("\n".join(["torch<0", *pins(version, ipython)]), "utf-8")
    options = ["--quiet", "--upgrade", "--upgrade-strategy=eager", f"--constraint={constraints}"]
    subprocess.run([venv / "bin" / "pip", "install", *options, "--editable", ".[test]"], cwd=ROOT, check=True)
    return venv / "bin"


def print_releases(programs: Path) -> None:
    listed = subprocess.check_output([programs / "pip", "list", "--format=freeze"], text=True)
    print(*re.findall(r"(?im)^(?:ipython|ipykernel|ipywidgets|numpy)==.*", listed), flush=True)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", choices=PYTHONS)
    parser.add_argument("ipython", nargs="?", default="latest", help="a release such as 8, or oldest, or latest")
    parser.add_argument("--all", action="store_true", help="run the tests that are not version-sensitive too")
    own_arguments, pytest_options = split_arguments(arguments)
    chosen = parser.parse_args(own_arguments)
    markers = f"not ({NOT_RUNNABLE})"
    if not chosen.all:
        markers += f" and ({VERSION_SENSITIVE})"

    failed = []
    for version, ipython in [(chosen.python, chosen.ipython)] if chosen.python else DEFAULT_PAIRS:
        name = f"Python {version} with IPython {ipython}"
        print(f"\n{name}", flush=True)
        programs = prepare(obtain_python(version), version, ipython)
        print_releases(programs)
        if not tests_pass(programs, ["-m", markers, *pytest_options]):
            failed.append(name)
    if failed:
        sys.exit(f"Failed on {' and '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
