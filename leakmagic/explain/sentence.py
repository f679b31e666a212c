"""A sentence about growth, kept as a template until we know what a run is called and how often it stores."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Sentence:
    """A template of ours, and the names and figures that fill it.

    The user's names must come in through `words`, so that they are never read as part of a template.
    Besides its `words`, a template may use:

    - `{run}`: "run", "step" or "second";
    - `{each_run}`: "each run", or "every 3 runs";
    - `{a_run}`, as the subject: "each run", or "one run in 3".
    """

    template: str
    words: Mapping[str, str] = field(default_factory=dict)

    def spell(self, run_noun: str, period: int = 1) -> str:
        """Return the text. `period` is the number of runs from one store to the next."""
        if period > 1:
            each_run, a_run = f"every {period:,} {run_noun}s", f"one {run_noun} in {period:,}"
        else:
            each_run = a_run = f"each {run_noun}"
        return self.template.format(run=run_noun, each_run=each_run, a_run=a_run, **self.words)
