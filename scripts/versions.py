"""Run the torch-free tests on the oldest and the newest supported Python that this machine has.

The oldest gets the floors of setup.py, the newest the latest releases. Arguments choose another pair, and
those after `--` go to pytest: `scripts/versions.py 3.12 8 -- -m cases`.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHONS = ("3.10", "3.11", "3.12", "3.13")
# ipykernel is no dependency, so it has no floor. This release is of IPython 7.34's time.
OLD_KERNEL = "ipykernel==6.17.*"
# These three test size, not versions, and would take a quarter of the time. `-- -k ""` brings them back.
NOT_SLOW = "not (a_million_deep or keeps_slowing or repeated_checks)"
PYTEST_OPTIONS = ("-n", "2", "--ignore-glob=*browser.py", "-m", "not cases and not install", "-k", NOT_SLOW)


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


def read_floors() -> dict[str, str]:
    return dict(re.findall(r'"([\w-]+)>=([\d.]+)"', (ROOT / "setup.py").read_text("utf-8")))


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
    """Makes or updates the pair's environment, and gives its folder of programs."""
    venv = ROOT / ".venvs" / f"{version}-ipython-{ipython}"
    subprocess.run([python, "-m", "venv", venv], check=True)
    constraints = venv / "constraints.txt"
    # No release meets `torch<0`: a package that asks for torch fails the install, instead of fetching gigabytes.
    constraints.write_text("\n".join(["torch<0", *pins(version, ipython)]), "utf-8")
    options = ["--quiet", "--upgrade", "--upgrade-strategy=eager", f"--constraint={constraints}"]
    subprocess.run([venv / "bin" / "pip", "install", *options, "--editable", ".[test]"], cwd=ROOT, check=True)
    return venv / "bin"


def passes(programs: Path, pytest_options: list[str]) -> bool:
    listed = subprocess.check_output([programs / "pip", "list", "--format=freeze"], text=True)
    print(*re.findall(r"(?im)^(?:ipython|ipykernel|ipywidgets|numpy)==.*", listed), flush=True)
    # The tools that the tests start must find this environment's kernel first.
    environment = {**os.environ, "PATH": os.pathsep.join([str(programs), *os.get_exec_path()])}
    command = [str(programs / "pytest"), *PYTEST_OPTIONS, *pytest_options]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", choices=PYTHONS)
    parser.add_argument("ipython", nargs="?", default="latest", help="a release such as 8, or oldest, or latest")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    chosen = parser.parse_args(arguments[:split])

    pythons = find_pythons()
    if not pythons or chosen.python not in (None, *pythons):
        sys.exit(f"Found no Python {chosen.python or ' or '.join(PYTHONS)} on the PATH or under pyenv's root")
    oldest, newest = min(pythons), max(pythons)
    pairs = [(chosen.python, chosen.ipython)] if chosen.python else [(oldest, "oldest"), (newest, "latest")]

    failed = []
    for version, ipython in pairs:
        name = f"Python {version} with IPython {ipython}"
        print(f"\n{name}", flush=True)
        if not passes(prepare(pythons[version], version, ipython), arguments[split + 1 :]):
            failed.append(name)
    if failed:
        sys.exit(f"Failed on {' and '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
