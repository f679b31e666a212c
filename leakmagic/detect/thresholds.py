"""Every number that decides a verdict from the evidence, with its reason. Sizes are in bytes.

How much evidence is gathered is up to `engine/policies`, whose budgets stand at the top of each policy.
"""

# The trend of exact figures

FEWEST_RUNS = 3
"""Random values seldom rise so often and evenly. It is also the shortest check: two rises, and one traced run."""
SURE_RISES = 4
"""Random values rise so often in a row once in 120 times, so these rises need not be even."""
EVEN = 0.75
"""Rises are even if the least is this share of the greatest."""
SMALL_SHARE = 0.25
"""A part that is less than this share of the whole is no part of the trend: a dip in a rise, or a late creep."""
SLOWING = 0.4
"""Growth whose rate falls below this share of its earlier rate may be a cache that is nearly full."""
ENOUGH_POINTS, UNSTEADY_RUNS = 8, 12
"""Fewer points, or fewer runs, do not show where the floor of a series lies that goes up and down."""
FALL_POINTS = 20
"""Fewer points seldom show how far random values can fall, so their floor must rise by that much more."""
SHORT_QUIET, LONG_QUIET = 6, 24
"""Runs without a rise that show a plateau: after steady growth, and after a step that might come again."""
PAUSE_SHARE = 1 / 8
"""A followed job's growth has ended once it has rested for this share of its climb. Less may be a final evaluation."""

# What is large enough to report

USUAL_RUNS = 5
"""A quiet verdict needs so many measured runs. They show twice what comes every second run."""
NOTABLE_BYTES = 8_000
"""The kernel and libraries take less than this now and then, for caches of their own."""
CYCLE_BYTES = 32_000
"""Less garbage than this in a run is usual in libraries, and does no harm."""
STEP_BYTES = 1_000_000
"""Libraries import, compile and cache at odd times. Less than this counts only if it is regular, or the user's."""
DRIFT_BYTES = 8_000_000
"""Healthy libraries drift by up to this in all, however long the job."""
LARGE_BYTES = 32_000_000
"""Healthy code moves a resident set, or piles up garbage, by less than this."""
MOST_APART = 8
"""More holders of one shape than this are one cause."""
MOST_HOLDERS = 2_000
"""Each holder is judged by Python code. Beyond so many, those that gained least are judged together."""
MINOR_BYTES = 1000
"""Less growth than this in a run is called minor, and a check stops early for it."""

# Limits

FEWEST_LINKED, CHAINED = 4, 0.6
"""From so many entries, one that reaches this share of a container's objects shows a chain, which no limit frees."""
MOST_SEARCHED = 200_000
"""A container with more objects than this is not searched for a chain."""
SAMPLE_ERROR = 4
"""So many objects of a sample may be found copied by a forked worker, or be missed, by chance."""

# The noise of counters

EVEN_COUNTER = 0.9
"""As `EVEN`, for a few readings of a counter. Caches that fill move it less evenly than a leak does."""
WANDER = 3
"""A counter that goes up and down must rise steadily, or by this many times its deepest fall."""
NATIVE_TOTAL, NATIVE_PER_RUN, NATIVE_DRIFT = 64_000, 100, 3_000
"""Unexplained growth in malloc counts from so much in all, and per run. Healthy libraries start with the third rate."""
DISTRIBUTED_PER_RUN = 4_000
"""torch's flight recorder keeps the last 2,000 collectives."""
BLOCKS_TOTAL, BLOCKS_PER_RUN, BLOCKS_DRIFT = 600, 4, 20
"""As for malloc, in Python's own small blocks. The kernel's threads hold a few hundred at times."""
RESIDENT_PER_RUN = 500_000
"""As for malloc, in a resident set. Its total is `LARGE_BYTES`."""
WORKER_PER_RUN = 100_000
"""A loader's workers do the same at each step, so less counts there. Their total is `DRIFT_BYTES`."""
HUGE_PAGE_BYTES, COARSE_RUNS = 2_200_000, 16
"""Where malloc keeps no count, a steady rise by more than a huge page leaves doubt. So do fewer quiet runs than these,
since a leak first fills the pages that the allocator holds free."""

# The errors of a snapshot's sizes

ESTIMATE_ERROR, DATA_ERROR = 0.5, 0.15
"""Sizes of objects, autograd nodes and resident pages are estimates. Buffers and compiled programs vary less."""
BLOCK_BYTES, BLOCKS_PER_OBJECT = 32, 4
"""Python counts small blocks, not their bytes. A lost one is charged as a number, and an object may have several."""
DEVICE_BLOCK = 512
"""CUDA's allocator rounds each block up to this."""
