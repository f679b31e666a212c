"""The magics' flags. One parser gives both the help and the checks."""

import argparse
import keyword
import shlex
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

from leakmagic.render.files import SUFFIXES, writable_target
from leakmagic.run.schedule import DEFAULT_WARMUP, Plan

PARSER = MagicArgumentParser(
    prog="%%leakcheck",
    description="Run the cell repeatedly, and report what it leaks.\n\n"
    "The cell's side effects repeat: it runs 7 times, or up to 60 times if something grows.",
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
PARSER.allow_abbrev = False  # an abbreviation would stop working when a flag is added
_add = PARSER.add_argument
_add("-n", dest="runs", metavar="RUNS", type=int, help="run exactly WARMUP + RUNS times; 3 or more")
_add("-w", dest="warmup", metavar="WARMUP", type=int, default=DEFAULT_WARMUP, help="unmeasured runs first (default: 2)")
_add("-o", dest="name", metavar="NAME", help="store the Report in this variable")
_add("--export", metavar="FILE", action="append", default=[], help=f"write {', '.join(SUFFIXES)}; may be repeated")
_add("--fail", action="store_true", help="raise LeakError if the verdict is leak or inconclusive")
_add("--text", action="store_true", help="print the report in place of the panel")
_add("-q", dest="quiet", action="store_true", help="show no report")


@dataclass(frozen=True)
class Options:
    plan: Plan
    name: str | None
    exports: list[Path]
    fail: bool
    text: bool
    quiet: bool


def split_words(line: str) -> list[str]:
    """Quotes group words and # starts a comment, but a backslash is itself, as in a Windows path."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        return list(takewhile(lambda word: not word.startswith("#"), lexer))
    except ValueError:
        raise UsageError(f"a quotation mark is not closed in: {line.strip()}") from None


def export_target(word: str) -> Path:
    try:
        return writable_target(word)
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from None


def parse_options(line: str) -> Options:
    flags = PARSER.parse_args(split_words(line))
    if flags.name is not None and (not flags.name.isidentifier() or keyword.iskeyword(flags.name)):
        raise UsageError(f"-o needs a variable name, not {flags.name!r}")
    try:
        plan = Plan(flags.runs, flags.warmup)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return Options(plan, flags.name, list(map(export_target, flags.export)), flags.fail, flags.text, flags.quiet)
