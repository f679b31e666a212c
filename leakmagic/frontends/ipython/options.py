"""The magics' flags. One parser gives both the help and the checks."""

import argparse
import keyword
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

from leakmagic.detect.ignore import DOUBLE_QUOTES, QUOTES, SINGLE_QUOTES
from leakmagic.engine.repeat.plan import Plan
from leakmagic.engine.session import DEFAULT_WARMUP
from leakmagic.frontends.features import standard_features
from leakmagic.frontends.hints import DASHES, flag_hints
from leakmagic.render.files import SUFFIXES, with_process, writable_target
from leakmagic.render.wording import printable
from leakmagic.units import parse_bytes

_WORD = re.compile(
    rf"(?P<flag>--[\w-]+=)?(?P<quoted>[{DOUBLE_QUOTES}].*?[{DOUBLE_QUOTES}]|[{SINGLE_QUOTES}].*?[{SINGLE_QUOTES}])(?!\S)|\S+",
)
_DASH = re.compile(f"[-{DASHES}]+")
_HELP = re.compile(rf"{_DASH.pattern}(h|help)|\?")
_SYNONYMS = {
    **dict.fromkeys(("runs", "repeat", "iterations", "number", "r"), "-n"),
    **dict.fromkeys(("out", "output", "name"), "-o"),
    **dict.fromkeys(("quiet", "silent"), "-q"),
    "warmup": "-w",
    "step": "--follow",
    "save": "--export",
    "exclude": "--ignore",
}

PARSER = MagicArgumentParser(
    prog="%%leakcheck",
    description="Run the cell repeatedly, and report what it leaks.\n\n"
    "The cell's side effects repeat: it runs 7 times, or up to 60 times if something grows. Without -n, each run\n"
    "starts from the same model, which ends up trained once. With --follow the cell runs once.",
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
PARSER.allow_abbrev = False  # an abbreviation would stop working when a flag is added
_add = PARSER.add_argument
_add("-n", dest="runs", metavar="RUNS", type=int, help="run exactly WARMUP + RUNS times, 3 or more; a model trains on")
_add("-w", dest="warmup", metavar="WARMUP", type=int, help="unmeasured runs first (default: 2)")
_add(
    "--loop",
    metavar="LINE",
    type=int,
    nargs="?",
    default=argparse.SUPPRESS,
    help="run the cell once, with each iteration of a loop as a run, and stop it when there are enough; "
    "LINE picks the loop",
)
_add(
    "--follow",
    metavar="STEP",
    nargs="?",
    default=argparse.SUPPRESS,
    help="run the cell once, to its end, with each training step as a run; "
    "STEP names another: a function, FILE:LINE, or a line of the cell",
)
_add("--peak", action="store_true", help="explain the highest point of one run: its height, line and what is alive")
_add("--watch", metavar="EXPR", action="append", default=[], help="show a number or a length, by run and by line")
_add(
    "--ignore", metavar="PATTERN", action="append", default=[], help="leave out a path and all below it; * is any text"
)
_add("-o", dest="name", metavar="NAME", help="store the Report in this variable")
_add("--export", metavar="FILE", action="append", default=[], help=f"write {', '.join(SUFFIXES)}; may be repeated")
_add("--fail", action="store_true", help="raise LeakError if the verdict is leak or inconclusive")
_add("--max-bytes", metavar="SIZE", default="0", help="growth per run that --fail lets pass, such as 2kB")
_add("--text", action="store_true", help="print the report in place of the panel")
_add("-q", dest="quiet", action="store_true", help="show no report")


@dataclass(frozen=True)
class Options:
    """The flags of one `%%leakcheck`."""

    plan: Plan
    loop_line: int | None
    follows: bool
    step: str | None
    name: str | None
    exports: list[Path]
    fail: bool
    max_bytes: int
    text: bool
    quiet: bool
    peak: bool


def split_words(line: str) -> list[str]:
    """Split a magic's line. Quotes around a word group it, and # starts a comment.

    In `cache['k']` or a Windows path, everything stays as it was typed.
    """
    words = []
    for word in _WORD.finditer(line):
        if word[0].startswith("#"):
            break
        if word[0].startswith(tuple(QUOTES)) and not word["quoted"]:
            raise UsageError(f"a quotation mark is not closed in: {line.strip()}")
        words.append((word["flag"] or "") + word["quoted"][1:-1] if word["quoted"] else word[0])
    return words


def _export_target(word: str) -> Path:
    try:
        return writable_target(with_process(word))
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from None


def parse_export(line: str) -> Path:
    """Return the file that a `%leakexport` line names."""
    words = split_words(line)
    is_flag = any(_DASH.match(word) and not Path(word).suffix for word in words)
    if len(words) != 1 or is_flag:
        how = "and no flags" if is_flag else "in quotes if it has spaces"
        raise UsageError(f"%leakexport takes one file name, {how}: %leakexport FILE, with {', '.join(SUFFIXES)}")
    return _export_target(words[0])


def _parse_flags(words: list[str]) -> argparse.Namespace:
    if any(map(_HELP.fullmatch, words)):
        raise UsageError(f"the cell was not run. This is the help, as %%leakcheck? shows it:\n\n{PARSER.format_help()}")
    try:
        flags: argparse.Namespace = PARSER.parse_args(words)
    except UsageError as error:
        hints = " ".join(flag_hints(words, PARSER, _SYNONYMS))
        raise UsageError(f"{hints or f'{printable(str(error))}.'} %%leakcheck? lists the flags.") from None
    # argparse takes a word with a typographic dash for the step.
    if hint := next(flag_hints([getattr(flags, "follow", None) or ""], PARSER, _SYNONYMS), ""):
        raise UsageError(hint)
    return flags


def _compiled(expression: str) -> CodeType:
    try:
        return compile(expression.strip(), "<watch>", "eval")
    except (SyntaxError, ValueError):
        is_curly = any(mark in expression for mark in QUOTES if not mark.isascii())
        how = "use straight quotes inside it" if is_curly else "put one with spaces in quotes"
        raise UsageError(f"--watch needs an expression, not {expression!r}; {how}") from None


def parse_options(line: str, namespace: dict[str, Any]) -> Options:
    flags = _parse_flags(split_words(line))
    if flags.name is not None and (not flags.name.isidentifier() or keyword.iskeyword(flags.name)):
        raise UsageError(f"-o needs a variable name, not {flags.name!r}")
    given = {
        "-n": flags.runs is not None,
        "-w": flags.warmup is not None,
        "--loop": "loop" in flags,
        "--watch": flags.watch,
    }
    if "follow" in flags and (others := [name for name, is_given in given.items() if is_given]):
        raise UsageError(f"--follow runs the cell once, as it is, so it does not go with {' or '.join(others)}")
    try:
        warmup = DEFAULT_WARMUP if flags.warmup is None else flags.warmup
        watches = [(text, partial(eval, _compiled(text), namespace)) for text in flags.watch]
        plan = Plan(
            flags.runs,
            warmup,
            watches,
            flags.ignore,
            is_loop="loop" in flags,
            features=standard_features(flags.peak),
        )
        max_bytes = parse_bytes(flags.max_bytes)
    except ValueError as error:
        raise UsageError(str(error)) from None
    exports = list(map(_export_target, flags.export))
    return Options(
        plan,
        getattr(flags, "loop", None),
        "follow" in flags,
        getattr(flags, "follow", None),
        flags.name,
        exports,
        flags.fail,
        max_bytes,
        flags.text,
        flags.quiet,
        flags.peak,
    )
