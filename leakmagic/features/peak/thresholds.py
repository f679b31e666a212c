"""The numbers that decide where a peak is and how it is described, each with its reason."""

FEWEST_RUNS, MOST_RUNS = 2, 4
"""One run shows where the peak is, and the next is stopped there. It takes more if the peak moves."""
NOISE = 64_000
"""Measuring itself takes up to so many bytes."""
TIE = 0.01
"""A line that comes within this share of a run's height, or within the noise, has reached the peak."""
KEPT_SHARE = 0.25
"""A line that keeps more than this of what it rose by is described by what it leaves. Less is a result made later."""
NOTABLE_ON_DEVICE = 1_000_000
"""From this height on an accelerator, the peak that is explained is the accelerator's."""
WORTH_A_HINT = 64_000_000
"""A clean report points to the peak of a run that has taken this much and given it back."""
