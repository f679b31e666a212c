"""The commands `leakmagic run` and `leakmagic show`."""

import argparse
import os
import sys
from functools import partial
from importlib import metadata
from io import BufferedWriter, FileIO
from typing import NoReturn

from leakmagic.frontends.api import fails
from leakmagic.frontends.following import Following
from leakmagic.frontends.hints import flag_hints
from leakmagic.render.files import SUFFIXES, with_process, writable_target
from leakmagic.render.layout import DrawingError
from leakmagic.report import load
from leakmagic.runtime.faults import Tolerating
from leakmagic.steps.script import MissingScriptError, Script, show_ending
from leakmagic.units import parse_bytes

# An abbreviation would stop working when a flag is added.
_Parser = partial(argparse.ArgumentParser, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
_SYNONYMS = {"follow": "--step", "exclude": "--ignore", **dict.fromkeys(("o", "output", "save"), "--export")}

PARSER = _Parser(
    prog="leakmagic",
    description="Find what leaks in a Python job: how much, what holds it, which line stored it,\nand the fix.",
    epilog="To start, put `leakmagic run` in place of `python`:\n  leakmagic run train.py --epochs 3",
)
PARSER.add_argument("--version", action="version", version=f"leakmagic {metadata.version('leakmagic')}")
_commands = PARSER.add_subparsers(dest="command", metavar="COMMAND", required=True, parser_class=_Parser)  # type: ignore[call-overload]

RUN = _commands.add_parser(
    "run",
    help="run a script as python would, and report what grows from step to step",
    usage="%(prog)s [--step STEP] [--ignore PATTERN]... [--export FILE]... [--fail]\n"
    "                     [--max-bytes SIZE] [--peak] (SCRIPT | -m MODULE) [ARGS...]",
    description="Run a script as python would, once and to its end, and report what grows from\n"
    "step to step. The report goes to stderr, and the exit status is the script's.",
    epilog="examples:\n"
    "  leakmagic run train.py --epochs 3\n"
    "  leakmagic run --step Service.handle --export report.html -m service\n"
    "  leakmagic run --fail --max-bytes 2kB train.py\n"
    "  torchrun --nproc-per-node 8 -m leakmagic run --export 'r{rank}.html' train.py",
)
_add = RUN.add_argument
_add("words", metavar="SCRIPT [ARGS...]", nargs=argparse.REMAINDER, help="all that follows SCRIPT is the script's")
_add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
_add(
    "--step",
    help="a function or method (Service.handle, pkg.module.function), or FILE:LINE; by default one training "
    "iteration, or else a call of the outermost nn.Module, or else one second",
)
_add(
    "--ignore", metavar="PATTERN", action="append", default=[], help="leave out a path and all below it; * is any text"
)
_add(
    "--export",
    metavar="FILE",
    action="append",
    default=[],
    help=f"write {', '.join(SUFFIXES)}, anew as evidence comes, so that a job that is killed leaves its report; "
    "{rank} and {pid} are filled in",
)
_add("--peak", action="store_true", help="explain the highest point of one step: its height, line and what is alive")
_add("--fail", action="store_true", help="exit with 1 if the script succeeds and the verdict is leak or inconclusive")
_add("--max-bytes", metavar="SIZE", default="0", help="growth per step that --fail lets pass, such as 2kB")

SHOW = _commands.add_parser(
    "show",
    help="print a saved report, or convert it",
    description="Print a report that was exported as .json, and write it in other formats.",
    epilog="example:\n  leakmagic show r0.json --export r0.html",
)
SHOW.add_argument("report", metavar="REPORT.json", help="a .json export")
SHOW.add_argument("--export", metavar="FILE", action="append", default=[], help=f"write {', '.join(SUFFIXES)}")


def execute(arguments: list[str]) -> int:
    """Return the exit status, or let the script's exception out, so that Python ends as it would have."""
    flags, unknown = PARSER.parse_known_args(arguments)
    if unknown:
        parser = RUN if flags.command == "run" else SHOW
        hints = " ".join(flag_hints([*unknown, vars(flags).get("report", "")], parser, _SYNONYMS))
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. {hints}".rstrip())
    return _run(flags) if flags.command == "run" else _show(flags)


def _refuse(parser: argparse.ArgumentParser, problem: object) -> NoReturn:
    parser.exit(2, f"{parser.prog}: error: {problem}\n")


def _show(flags: argparse.Namespace) -> int:
    try:
        report, exports = load(flags.report), list(map(writable_target, flags.export))
        print(repr(report).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
        for path in exports:
            report.export(path)
    except (ValueError, OSError, DrawingError) as error:
        _refuse(SHOW, error)
    return 0


def _run(flags: argparse.Namespace) -> int:
    if not (command := flags.words[flags.words[:1] == ["--"] :]):
        RUN.error("give a SCRIPT, or -m MODULE")
    script, pid, say = Script(command, flags.is_module), os.getpid(), _Messages().say
    try:
        max_bytes = parse_bytes(flags.max_bytes)
        following = Following(script.target, flags.step, flags.ignore, flags.export, announce=say, peak=flags.peak)
    except (ValueError, TypeError, OSError) as error:
        _refuse(RUN, error)
    try:
        script.load()
    except MissingScriptError as error:
        _refuse(RUN, next(flag_hints(command[:1], RUN, _SYNONYMS), error))
    except BaseException as error:
        show_ending(error)
        raise
    try:
        with following:
            script.run(following._prepared)
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        if os.getpid() == pid:  # a child that the script forked may come this way too
            _flush()
            say(repr(following.report))
    return int(flags.fail and os.getpid() == pid and fails(following.report, max_bytes))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with Tolerating(Exception):  # the script may have put anything there
            stream.flush()


class _Messages:
    """Writes to the process's stderr, whatever the script does with `sys.stderr`."""

    def __init__(self) -> None:
        self._encoding = sys.stderr.encoding if sys.stderr else None
        rank = with_process("{rank}")
        is_alone = rank == "0" and os.environ.get("WORLD_SIZE", "1") == "1"
        self._label = "leakmagic" if is_alone else f"leakmagic, rank {rank}"

    def say(self, text: str) -> None:
        """Write a message in one piece, since ranks share the stream, and on a new line, below any progress bar."""
        if self._encoding:
            with Tolerating(OSError), BufferedWriter(FileIO(2, "wb", closefd=False)) as stream:
                stream.write(f"\n{self._label}: {text}\n".encode(self._encoding, "backslashreplace"))
