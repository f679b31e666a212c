"""The numbers that decide where a peak is and how it is described, each with its reason."""

PEAK_RUNS, MOST_PEAK_RUNS = 2, 4
"""One run shows where the peak is, and the next is stopped there. It takes more if the peak moves."""
PEAK_TIE, PEAK_NOISE = 0.01, 64_000
"""A line that comes within this share of a run's height, or so many bytes, has reached the peak."""
PEAK_MARK_NOISE = 1 << 18
"""The kernel's mark cannot tell less. Its count lags by 32 pages on each CPU, and a reading of ours touches some."""
PEAK_STEP_SHARE, PEAK_STEP = 0.03, 1_000_000
"""Once the kernel's mark has risen by this share of a line's rise, and so many bytes, malloc's count is read again."""
PEAK_KEPT_SHARE = 0.25
"""A line that keeps more than this of what it rose by is described by what it leaves. Less is a result made later."""
PEAK_DEVICE = 1_000_000
"""From this height on an accelerator, the peak that is explained is the accelerator's."""
PEAK_HINT = 64_000_000
"""A clean report points to the peak of a run that has borrowed this much."""
