"""Run the tests that need torch on its older releases, from conda-forge's CPU builds. It needs micromamba or conda.

Arguments choose the releases, and those after `--` go to pytest: `scripts/torch_versions.py 2.1.2 -- -k operator`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from environments import ENVIRONMENTS, ROOT, create_from_conda_forge, split_arguments, tests_pass

RELEASES = {
    "1.11": ("python=3.10", "pytorch=1.11=cpu*", "numpy<2"),
    "2.1.2": ("python=3.11", "pytorch=2.1.2=cpu_mkl*", "numpy<2"),
    "2.6": ("python=3.12", "pytorch=2.6=cpu_mkl*", "numpy"),
}


def prepare(release: str) -> Path:
    """Make or update the release's environment, and return its folder of programs."""
    prefix = ENVIRONMENTS / f"torch-{release}"
    create_from_conda_forge(prefix, RELEASES[release])
    install = ["install", "--quiet", "--editable", ".[test]", "micrograd", RELEASES[release][-1]]
    subprocess.run([prefix / "bin" / "pip", *install], cwd=ROOT, check=True)
    return prefix / "bin"


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", help=f"of {', '.join(RELEASES)}; all by default")
    own_arguments, pytest_options = split_arguments(arguments)
    releases = parser.parse_args(own_arguments).releases or list(RELEASES)
    if unknown := set(releases) - set(RELEASES):
        parser.error(f"no such release: {', '.join(sorted(unknown))}")

    failed = []
    for release in releases:
        print(f"\ntorch {release}", flush=True)
        if not tests_pass(prepare(release), ["-m", "torch", *pytest_options]):
            failed.append(release)
    if failed:
        sys.exit(f"Failed on torch {' and '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
