"""What the scripts that test on other Pythons and other releases of torch share."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENTS = ROOT / ".venvs"


def create_from_conda_forge(prefix: Path, packages: Sequence[str]) -> None:
    """Install `packages` and pip in the folder `prefix`, unless that was done before."""
    if (prefix / "bin" / "pip").exists():
        return
    conda = shutil.which("micromamba") or shutil.which("conda")
    if not conda:
        sys.exit(f"Installing {' '.join(packages)} needs micromamba or conda, and neither is on the PATH")
    options = ["--yes", "--quiet", "--prefix", str(prefix), "--override-channels", "--channel", "conda-forge"]
    subprocess.run([conda, "create", *options, "pip", *packages], check=True)


def tests_pass(programs: Path, options: Sequence[str]) -> bool:
    """Run the pytest that is in the folder `programs`, and return whether it passed."""
    # The tools that the tests start must find this environment's kernel first.
    environment = {**os.environ, "PATH": os.pathsep.join([str(programs), *os.get_exec_path()])}
    command = [str(programs / "pytest"), "-n", "2", "--dist", "loadgroup", *options]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the script's own arguments, and those after `--`, which are for pytest."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:split], arguments[split + 1 :]
