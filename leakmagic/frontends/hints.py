"""What a mistyped flag was meant to be."""

import argparse
import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches

DASHES = "\u2010-\u2015\u2212\ufe63\uff0d"
"""Word processors and chat programs put these for - and --."""
_FLAG = re.compile(rf"(?P<dashes>[-{DASHES}]*)(?P<name>[A-Za-z][-\w{DASHES}]*)(?P<value>=.*)?")


def flag_hints(words: Iterable[str], parser: argparse.ArgumentParser, synonyms: Mapping[str, str]) -> Iterator[str]:
    """Yield a sentence for each word that is no flag of `parser`, but resembles one."""
    flags = [flag for action in parser._actions for flag in action.option_strings]
    meant = {**{flag.lstrip("-"): flag for flag in flags}, **synonyms}
    for word in words:
        found = _FLAG.fullmatch(word)
        if not found or not (found["dashes"] or found["value"]) or word.partition("=")[0] in flags:
            continue
        name = re.sub(f"[_{DASHES}]", "-", found["name"]).lower()
        if close := get_close_matches(name, meant, 1, 0.7) or [known for known in meant if known.startswith(name)]:
            why = " has a dash that is not a plain hyphen" if re.search(f"[{DASHES}]", word) else " is not a flag"
            yield f"{word.partition('=')[0]}{why}: did you mean {meant[close[0]]}?"
