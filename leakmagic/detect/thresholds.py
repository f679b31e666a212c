"""Every number on which a verdict turns, with its reason. Sizes are in bytes."""

# Runs

DEFAULT_WARMUP = 2
"""The first run makes caches and gradients, and the second an optimizer's state."""
FEWEST_RUNS = 3
"""Two rises tell growth from a step, and one run is traced."""
USUAL_RUNS = 5
"""Enough to see twice what comes every second run."""
MOST_RUNS = 58
"""Native caches fill for 25 runs and more. With the usual warm-up this is 60 executions."""
PATIENCE_SECONDS = 10
"""After this a check stops, unless it is in doubt."""
LOOP_PATIENCE_SECONDS = 30
"""The same for a loop with no steady growth, whose bursts may be hundreds of iterations apart."""
DOUBT_RUNS = 16
"""A check that is in doubt takes this many, however slow they are."""
TRAINING_EXECUTIONS = 12
"""Each execution that steps an optimizer changes the user's model, so only doubt earns more than these."""
MINOR_BYTES = 1000
"""Less growth than this a run is called minor, and earns no more runs."""
DISTRIBUTED_RUNS = 10
"""Ranks must stay in step, so none may decide for itself to run on."""
QUIET_ITERATIONS, QUIET_SECONDS = 400, 1.0
"""A loop's iterations repeat nothing, so a quiet one is followed for longer: readers work in bursts."""
MOST_ITERATIONS, PERIODS_WANTED = 5000, 5
"""A loop that grows in bursts is followed through so many of them."""

# Snapshots

SNAPSHOT_SPACING = 1.5
"""Each comes this many times later than the last, so that their cost in all is linear in the runs."""
EVENT_BYTES, EVENT_SHARE = 8_000, 0.25
"""A run whose counters move so differently from the last one's is worth a snapshot."""
SNAPSHOTS_IN_DOUBT, SNAPSHOTS_ON_EVENTS = 6, 16
"""At most so many for each doubling of the runs."""
MANY_YOUNG_OBJECTS = 20_000
"""Once a check has retained so many, collecting after each run would take quadratic time."""
ALWAYS_READ = 64
"""After this many runs, the counters that are slow to read are read only once in as many."""

# Following

QUIET_SPACING, RISING_SPACING = 8, 3
"""Each routine snapshot comes this many times later than the last; sooner while something of the user's has risen."""
LEAKING_ROUTINE_RUNS = 256
"""A leak makes each snapshot dearer than the last. After so many runs of one, they come by the clock alone."""
STEADY_READINGS = 128
"""A container that has grown in every run is read at gaps of its age divided by this."""
SNAPSHOT_SHARE, SPARE_SNAPSHOTS = 0.015, 10
"""Of the job's time, for snapshots that are called for. A short job needs some before it has earned them."""
ROUTINE_SHARE = 0.005
"""Of its time, for snapshots that nothing calls for."""
COUNTING_SHARE, SPARE_COUNTING_SECONDS = 0.003, 0.1
"""Of its time, for the counters."""
GAUGING_SHARE, SPARE_GAUGING_SECONDS = 0.004, 0.25
"""Of its time, for the lengths of containers that have grown."""
PUBLISHING_SHARE, SPARE_PUBLISHING_SECONDS = 0.004, 0.2
"""Of its time, for the live report and the exports."""
MOST_SNAPSHOTS, MOST_GAUGES, CHART_POINTS = 40, 8, 128
"""What we keep of a job, however long it is."""
RISE_BYTES, RISE_READINGS = 64_000, 3
"""The counters call for a snapshot once they have stayed so far above their record for so many readings."""
PLATEAU_SHARE = 1 / 8
"""Growth has a limit only once it has stood still for this share of its climb. A shorter pause may be a final test."""
IRREGULAR_BYTES = 1_000_000
"""Over a long job libraries import, compile and cache. Less than this counts only if it is regular, or the user's."""
DRIFT_BYTES = 8_000_000
"""What healthy libraries drift by in all, however long the job."""
PILED_GARBAGE = 32_000_000
"""Garbage that piles up so high is reported, however little of it each step leaves."""
ANNOUNCED_STEPS = 64
"""Native caches fill for 40 steps, so a leak is announced only from here."""
ANNOUNCED_NATIVE_BYTES = 64_000_000
"""With inputs of many shapes they fill for hundreds, so native growth alone is announced only from this size."""

# Trends

EVEN = 0.75
"""Rises are even if the least is this share of the greatest. Random values seldom rise evenly."""
EVEN_COUNTER = 0.9
"""The same for an allocator's counter, which healthy code moves too."""
SURE_RISES = 4
"""Random values rise so often in a row once in 120 times."""
NOISE_SHARE = 0.25
"""A series that falls by less than this share of its rise counts as rising."""
SLOWING = 0.4
"""Growth whose rate falls below this share of its earlier rate may be a cache that is nearly full."""
ENOUGH_POINTS, UNSTEADY_RUNS = 8, 12
"""Fewer points, or fewer runs, do not show where the floor of an unsteady series lies."""
FALL_POINTS = 20
"""Fewer points seldom show how far random values can fall, so their floor must rise by that much more."""
SAWTOOTH_RUNS = 6
"""Random values seldom climb for so long."""
SHORT_QUIET, LONG_QUIET = 6, 24
"""Runs without a rise that show a plateau: after steady growth, and after a step that might come again."""

# Signatures

NOTABLE_BYTES = 8_000
"""The kernel and libraries take less than this now and then, for caches of their own."""
MOST_APART = 8
"""More holders of one shape than this are one cause."""
MOST_HOLDERS = 2_000
"""Each is judged by Python code. Those that gained least are judged together."""
MOVED = 0.25
"""What a holder gains was moved there if the heap's total for that type changes by less than this share of it."""
CYCLE_BYTES = 32_000
"""Less garbage than this a run is usual in libraries, and does no harm."""
GARBAGE_BLOCK = 200
"""More than a small object takes on average, so that no garbage worth weighing is passed over."""

# Compilations

COMPILATIONS_KEPT = 32
"""A line's latest compilations tell what each takes, and whether it stays."""
COMPILING_PAUSE = 2
"""A line has stopped compiling once it has rested for so many of its usual gaps."""
COMPILED_ERROR = 0.1
"""malloc's growth while JAX compiles is within 3% of what stays. A program's first run takes a little more."""

# The ledger

NATIVE_TOTAL, NATIVE_LEAST = 64_000, 100
"""Unexplained growth in malloc counts from so much in all, and so much per run."""
NATIVE_DRIFT = 3_000
"""Healthy libraries drift by up to this a run over their first dozen runs."""
NATIVE_STEP = 1_000_000
"""One-off steps are usual with new input shapes. From this size they are reported."""
DISTRIBUTED_DRIFT = 4_000
"""torch's flight recorder keeps the last 2,000 collectives."""
BLOCKS_TOTAL, BLOCKS_LEAST, BLOCKS_DRIFT = 600, 4, 20
"""As for malloc, in Python's own small blocks. The kernel's threads hold a few hundred at times."""
BLOCK_BYTES = 32
"""What a number takes. Python counts its blocks and not their bytes, so a lost one is charged this."""
BLOCKS_PER_OBJECT = 4
"""A container or an instance also has tables, so each object that we see may explain this many."""
ESTIMATE_ERROR, DATA_ERROR = 0.5, 0.15
"""Sizes of objects and autograd nodes are estimates. Those of buffers are exact, but for spare capacity."""
SIZE_CLASS_ERROR = 0.25
"""jemalloc has four size classes to each doubling, so a buffer may take this much more. tcmalloc has finer ones."""
RESIDENT_TOTAL, RESIDENT_DRIFT = 32_000_000, 500_000
"""A resident set moves in steps of megabytes on healthy code."""
RESIDENT_FACTOR = 1.5
"""What malloc or Python takes may become resident too, with slack."""
COARSE_TOTAL = 2_200_000
"""Where malloc keeps no count, a rise that goes on is in doubt from this size, which is more than one huge page."""
COARSE_SHOWN = 0.5
"""The share of a leak that is sure to show there. The rest may lie in pages that the last snapshot freed."""
COARSE_RUNS = 16
"""A leak first fills the resident pages that the allocator holds free, so fewer quiet runs settle nothing."""
OWN_PAGES = 2
"""Snapshots leave free pages behind: in all, up to this many times as much as the one that left most."""
PLATEAU_REACHED = 0.95
"""A counter creeps on after it has levelled off, so its climb ends at this share of its height."""
DEVICE_BLOCK = 512
"""CUDA's allocator rounds each block up to this."""
SENSITIVITY_MARGIN = 1.5
"""A clean report claims only growth that is this far above a floor, since noise can take a leak just below one."""
LINE_NOISE = 20_000
"""One traced run cannot place less native growth than this on a line."""

# Traced allocations

ACCOUNTED, MATCHING = 0.5, 0.25
"""Stacks explain a remainder if they add up to within the first share of it, or one is within the second."""
SLOWEST_TRACED_SECONDS = 10
"""Tracing allocations can make a run ten times slower, and memray writes each to a file. A longer run is spared."""
PINNED_FACTOR = 10
"""An object pins native memory if that is so many times its own size."""

# Child processes

WORKER_TOTAL, WORKER_DRIFT = 8_000_000, 100_000
"""A loader's workers do the same at each step, so even growth counts from less than in a resident set."""
WORKER_READINGS, WORKER_PARTS = 64, 8
"""What we keep of a process's life, and the parts whose floors are compared."""
WORKER_STILL = 0.02
"""Memory that stays within this share of its climb has stopped."""
WORKER_SPACING = 1 / 4
"""While following, processes are read at gaps of this share of their age. Each reading takes milliseconds."""
WORKER_SHARE, SPARE_WORKER_SECONDS = 0.004, 0.6
"""Of a job's time, for those readings."""
SAMPLE_ERROR = 4
"""So many objects of a sample may be found copied, or be missed, by chance."""

# The peak
