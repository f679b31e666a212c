"""Run the tests that need torch on its older releases, from conda-forge's CPU builds. It needs micromamba or conda.

Arguments choose the releases, and those after `--` go to pytest: `scripts/torch_versions.py 2.1.2 -- -k operator`.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASES = {
    "1.11": ("python=3.10", "pytorch=1.11=cpu*", "numpy<2"),
    "2.1.2": ("python=3.11", "pytorch=2.1.2=cpu_mkl*", "numpy<2"),
    "2.6": ("python=3.12", "pytorch=2.6=cpu_mkl*", "numpy"),
}


def prepare(release: str) -> Path:
    """Makes or updates the release's environment, and gives its folder of programs."""
    prefix = ROOT / ".venvs" / f"torch-{release}"
    if not (prefix / "bin" / "pip").exists():
        conda = shutil.which("micromamba") or shutil.which("conda") or sys.exit("Found neither micromamba nor conda")
        options = ["--yes", "--quiet", "--prefix", str(prefix), "--override-channels", "--channel", "conda-forge"]
        subprocess.run([conda, "create", *options, "pip", *RELEASES[release]], check=True)
    install = ["install", "--quiet", "--editable", ".[test]", "micrograd", RELEASES[release][-1]]
    subprocess.run([prefix / "bin" / "pip", *install], cwd=ROOT, check=True)
    return prefix / "bin"


def passes(programs: Path, pytest_options: list[str]) -> bool:
    # The tools that the tests start must find this environment's kernel first.
    environment = {**os.environ, "PATH": os.pathsep.join([str(programs), *os.get_exec_path()])}
    command = [str(programs / "pytest"), "-n", "2", "-m", "torch", *pytest_options]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", help=f"of {', '.join(RELEASES)}; all by default")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    releases = parser.parse_args(arguments[:split]).releases or list(RELEASES)
    if unknown := set(releases) - set(RELEASES):
        parser.error(f"no such release: {', '.join(sorted(unknown))}")

    failed = []
    for release in releases:
        print(f"\ntorch {release}", flush=True)
        if not passes(prepare(release), arguments[split + 1 :]):
            failed.append(release)
    if failed:
        sys.exit(f"Failed on torch {' and '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
