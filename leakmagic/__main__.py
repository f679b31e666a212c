"""Where `leakmagic` and `python -m leakmagic` start."""

import sys


def main() -> int:
    # Python put our launcher's folder there, or the working one. Neither is the script's, or has modules for us.
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        del sys.path[0]
    from leakmagic.frontends.cli import execute

    return execute(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
