"""What a verdict may claim, on heaps and schedules off the beaten path. Each leak has a look-alike that stays quiet."""

import ctypes
import re
import sys

import pytest
import simulated_clock
from support import run_script

import leakmagic

DEEP = """
    class Link: pass
    top = end = Link()
    for _ in range(2000): end.next = end = Link()
    end.rows = []
    del end
    def rows(link):
        while hasattr(link, "next"): link = link.next
        return link.rows
"""


def test_list_two_thousand_attributes_deep(check):
    (finding,) = check(DEEP, "rows(top).append(bytes(4000))", "-n 6").findings

    assert re.fullmatch(r"top(\.next)+\S* … \S*\.rows\[-1\]", finding.path)
    assert (len(finding.path) <= 200, finding.cell_line.line) == (True, 2)
    assert check("", "rows(top)[:] = [bytes(4000)]", "-n 6").verdict == "clean"


@pytest.mark.parametrize("period", [2, 3])
def test_store_under_a_random_key_now_and_then_is_one_finding_with_its_period(check, period):
    setup = "import random; rng = random.Random(1); groups = {key: [] for key in 'abcd'}; n = 0"

    report = check(setup, f"n += 1\nif n % {period} == 0: groups[rng.choice('abcd')].append(bytes(4000))", "-n 24")

    found = [(one["path"], one["period"], one["cell_line"]["line"]) for one in report.to_dict()["findings"]]
    assert found == [("groups[*][-1]", period, 3)]
    assert report.bytes_per_run == pytest.approx(4000 / period, rel=0.05)
    assert f"stored every {period} runs" in str(report)


@pytest.mark.parametrize(("runs", "phase"), [(200, 0), (200, 31), (120, 0), (120, 31)])
def test_store_on_every_fiftieth_run(tmp_path, runs, phase):
    source = f"""
        import itertools, leakmagic
        kept, count = [], itertools.count({phase})
        def step():
            if next(count) % 50 == 49: kept.append(bytes(500_000))
        report = leakmagic.check(step, runs={runs})
        found = [(one["path"], one["period"]) for one in report.to_dict()["findings"]]
        print(report.verdict, found, report.bytes_per_run)
    """

    assert run_script(tmp_path, source) == "leak [('kept[-1]', 50)] 10001\n"


@pytest.mark.parametrize("seed", [5, 105, 111])  # their sizes happen to drift upward
def test_small_message_of_random_size_is_no_leak_unlike_one_that_is_added_to(check, seed):
    cell = "box.message = bytes(1000 + rng.randrange(60))"
    setup = f"import random, types; rng, box = random.Random({seed}), types.SimpleNamespace(); {cell}"

    assert check(setup, cell, "-n 16").verdict == "clean"
    assert [one.path for one in check("", "box.message += b'ab'", "-n 16").findings] == ["box.message"]


def test_value_of_a_context_variable_is_named_by_the_variable(check):
    setup = "import contextvars; seen = contextvars.ContextVar('seen'); seen.set([]);"

    assert [one.path for one in check(setup, "seen.get().append(1.5)", "-n 6").findings] == ["seen.get()[-1]"]
    assert check("", "seen.set([bytes(4000)]);", "-n 6").verdict == "clean"


def test_numbers_that_fill_old_instances_are_no_leak_unlike_new_attributes(check):
    setup = "import types; rows = [types.SimpleNamespace(score=None) for _ in range(500)]; n = 0"

    assert check(setup, "n += 1; rows[n].score = n / 7").verdict == "clean"
    assert check(setup, "n += 1; setattr(rows[0], f'score{n}', n / 7)").verdict == "leak"


def test_old_container_that_only_c_code_holds_is_a_holder(check):
    setup = """
        import ctypes
        rows = [0.5]; address = id(rows); ctypes.pythonapi.Py_IncRef(ctypes.py_object(rows))
        del rows
        def find(): return ctypes.cast(address, ctypes.py_object).value
    """

    (finding,) = check(setup, "find().append(bytes(4000))", "-n 6").findings

    assert (finding.path, finding.cell_line.line) == ("(unnamed list)[-1]", 2)


def test_lost_empty_list_is_not_shown_as_an_old_one_that_starts_with_none(check):
    setup = """
        import ctypes
        def lose(obj): ctypes.pythonapi.Py_IncRef(ctypes.py_object(obj))
        lose([None] * 5000)
    """

    report = check(setup, "lose([])", "-n 6")

    assert "list, 0 items" in str(report)
    assert report.bytes_per_run == sys.getsizeof([])


BUFFER = """
    class Buffer:
        def __init__(self):
            self.capacity, self.max_size, self.maxlen, self.at, self.rows = 1000, 512, 256, 0, []
        def trim(self):
            while len(self.rows) > self.capacity: self.rows.pop(0)
        def push(self, row):
            {}
    buffer, MOST = Buffer(), 1000
"""
ENFORCED = [
    "self.rows.append(row); self.trim()",
    "self.rows.append(row); del self.rows[: -self.capacity]",
    "self.rows.append(row)\nif len(self.rows) > MOST: self.rows.pop(0)",
    "self.rows = (self.rows + [row])[-1000:]",
    "if len(self.rows) < self.capacity:\n    self.rows.append(row)",
    "if self.at >= len(self.rows): self.rows.append(row)\nelse: self.rows[self.at] = row\n"
    "self.at = (self.at + 1) % self.capacity",
]
UNRELATED = [
    "self.rows.append(row)",
    "self.rows.append(row[: self.max_size * 99])",
    "if len(row) > self.max_size: self.rows.append(row)",
    "self.rows.append(row)\nif len(self.rows) % self.maxlen == 0: print('progress')",
    "self.rows.append(row)\nif len(self.rows) > self.capacity: print('many')",
    "self.rows.append(row)\nif len(self.rows) > self.maxlen:\n    self.rows[0] = row",
]


@pytest.mark.parametrize("body", ENFORCED + UNRELATED)
def test_limit_counts_only_if_the_storing_function_enforces_it(check, body):
    report = check(BUFFER.format(body.replace("\n", "\n" + 12 * " ")), "buffer.push(bytes(9000))", "-n 5")

    assert report.verdict == ("bounded" if body in ENFORCED else "leak"), report
    assert ("limit of 1,000 entries, about 9.0" in str(report)) is (body in ENFORCED)


@pytest.mark.parametrize(("maxlen", "verdict"), [(10**9, "leak"), (100, "bounded")])
@pytest.mark.mechanism
def test_limit_beyond_the_machine_is_none(check, maxlen, verdict):
    report = check(
        f"import collections; recent = collections.deque(maxlen={maxlen})", "recent.append(bytes(900_000))", "-n 5"
    )

    assert report.verdict == verdict
    assert ("more than is free" in str(report)) is (verdict == "leak")


@pytest.mark.parametrize(("entry", "verdict"), [("(recent[-1], bytes(9000))", "leak"), ("(0, bytes(9000))", "bounded")])
def test_limit_frees_nothing_if_each_entry_holds_the_one_before(check, entry, verdict):
    setup = "import collections; recent = collections.deque([0], maxlen=100)"

    assert check(setup, f"recent.append({entry})", "-n 8").verdict == verdict


@pytest.mark.parametrize(
    ("cell", "verdict"),
    [
        ("recent.append((bytearray(9000),))", "bounded"),
        ("recent.append(bytearray(9000))", "bounded"),
        ("recent[0][0].append(bytearray(9000))", "leak"),
        ("recent.append((recent[-1], bytearray(9000)))", "leak"),
    ],
)
def test_full_container_that_takes_heavier_entries_is_bounded(check, cell, verdict):
    setup = "import collections; recent = collections.deque((([],) for _ in range(100)), maxlen=100)"

    assert check(setup, cell, "-n 8").verdict == verdict


def test_slots_that_are_being_filled_are_bounded(check):
    report = check("slots = [None] * 1000; n = 0", "slots[n % 1000] = bytes(9000); n += 1", "-n 8")

    assert report.findings[0].summary.startswith("slots fills up to its limit of 1,000 entries")


@pytest.mark.mechanism
def test_sawtooth_is_bounded_with_its_height_and_period(check):
    report = check("rows = []", "rows.append(bytes(100_000))\nif len(rows) == 8: rows.clear()", "")

    assert [one.summary for one in report.findings] == ["rows climbs by 700 kB and falls back, every 8 runs"]
    assert report.verdict == "bounded"


@pytest.mark.mechanism
def test_entries_that_move_from_one_list_to_another_are_no_leak(check):
    setup = "done, todo = [], [bytes(9000) for _ in range(99)]"

    assert check(setup, "done.append(todo.pop())", "-n 8").verdict == "bounded"
    assert check(setup, "done.append(todo.pop() * 3)", "-n 8").verdict == "leak"


POOL = """
    import weakref
    class Ring:
        def __init__(self):
            self.itself, self.data = self, bytes(50_000)
            alive.add(self)
    alive = weakref.WeakSet()
    pool = [Ring() for _ in range(99)]
"""


@pytest.mark.mechanism
def test_old_cycles_that_are_replaced_one_by_one_are_no_leak(check):
    assert check(POOL, "pool.pop(0); pool.append(Ring())", "-n 10").verdict in ("clean", "cycle")


LOSE = """
    import ctypes, leakmagic, random, re
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    def lose_numbers(count):
        for _ in range(count): ctypes.pythonapi.Py_IncRef(ctypes.py_object(random.random()))
"""


@pytest.mark.mechanism
def test_numbers_that_c_code_loses_are_a_leak(tmp_path):
    source = f"""{LOSE}
    report = leakmagic.check(lambda: lose_numbers(2000))
    print(report.verdict, report.findings[0].kind, round(report.bytes_per_run, -3), bool(report.findings[0].cell_line))
    print(leakmagic.check(lambda: [random.random() for _ in range(2000)]).verdict)
    """

    assert run_script(tmp_path, source) == "leak native 64000 True\nclean\n"


def test_one_larger_block_among_lost_numbers_does_not_make_each_larger(tmp_path):
    source = f"""{LOSE}
    calls = [(int, "9" * 15)] * 200 + [(bytes, 460)]
    def step():
        for make, given in calls: ctypes.pythonapi.Py_IncRef(ctypes.py_object(make(given)))
    print(leakmagic.check(step).bytes_per_run)
    """

    assert float(run_script(tmp_path, source)) == pytest.approx(200 * 32 + 496, rel=0.05)


def test_what_we_keep_between_snapshots_hides_no_lost_numbers(tmp_path):
    source = f"""{LOSE}
    rows, runs = [], iter(range(99))
    def step():
        lose_numbers(100)
        next(runs) % 3 or rows.append(1)  # a rare store earns many snapshots
    print(*(one.bytes_per_run for one in leakmagic.check(step, runs=50).findings if one.kind == "native"))
    """

    assert float(run_script(tmp_path, source)) == pytest.approx(100 * 32, rel=0.1)


@pytest.mark.parametrize("runs", [None, 5, 24])
def test_leak_just_above_what_a_clean_report_claims_is_found(tmp_path, runs):
    source = f"""{LOSE}
    import itertools, mmap
    def size(text): return int(float(text.split()[0]) * {{"B": 1, "kB": 1e3, "MB": 1e6}}[text.split()[1]] * 1.05)
    def mapped(length):
        libc.mmap.restype = ctypes.c_void_p
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        ctypes.memset(libc.mmap(None, ctypes.c_size_t(length), 3, flags, -1, ctypes.c_long(0)), 1, length)
    claim = str(leakmagic.check(lambda: None, runs={runs}))
    period = int((re.search(r"every (\\d+) runs", claim) or [0, 1])[1])
    native, outside = (size(re.search(rf"([\\d.]+ \\w+) per run{{end}}", claim)[1]) for end in (";", " in memory"))
    numbers = int(re.search(r"(\\d+) lost numbers", claim)[1]) + 1
    kept, count = [], itertools.count()
    steps = [
        lambda: next(count) % period or kept.append([]),
        lambda: libc.malloc(native),
        lambda: lose_numbers(numbers),
        lambda: mapped(outside),
    ]
    print(claim.split()[0], [leakmagic.check(step, runs={runs}).verdict for step in steps])
    """
    if not hasattr(ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("needs glibc's counter")

    assert run_script(tmp_path, source) == "CLEAN ['leak', 'leak', 'leak', 'leak']\n"


def generator_step():
    yield


async def async_generator_step():
    yield


@pytest.mark.parametrize("step", [generator_step, async_generator_step])
def test_step_whose_body_would_never_run_is_refused(step):
    with pytest.raises(TypeError, match="generator function, so calling it ran nothing"):
        leakmagic.assert_no_leaks(step)


def test_growth_by_type_agrees_with_objgraph(tmp_path):
    source = """
        import leakmagic, objgraph
        class Row: pass
        kept = []
        def step(): kept.extend([Row(), Row(), {kept.append}, lambda: 0])
        ours = {row["name"]: row["count_per_run"] for row in leakmagic.check(step, runs=8).to_dict()["types"]}
        objgraph.growth(None, peaks := {})
        for _ in range(100): step()
        theirs = {name: round(rise / 100) for name, _, rise in objgraph.growth(None, peaks) if rise > 50}
        print(theirs == {name: count for name, count in ours.items() if count}, sorted(theirs))
    """

    assert run_script(tmp_path, source) == "True ['Row', 'builtin_function_or_method', 'function', 'set']\n"


@pytest.mark.parametrize("slow_run", range(10, 22))
def test_leak_has_its_finding_whenever_patience_runs_out(slow_run):
    kept = []

    def step():
        kept.append(bytes(4000))
        simulated_clock.sleep(3600 if len(kept) == slow_run else 0)

    report = leakmagic.check(step)

    assert report.executions == slow_run + 1
    assert [(one.path, one.cell_line is not None) for one in report.findings] == [("kept[-1]", True)]


def test_list_that_gains_ever_more_of_the_same_objects_is_not_taken_for_fixed_slots(check):
    setup = "hooks, outputs = [], []"

    report = check(setup, "hooks.append(lambda: 0)\noutputs += [bytes(60_000)] * len(hooks)", "")

    assert (report.verdict, report.findings[0].path[:7]) == ("leak", "outputs"), report


def test_type_that_grows_only_in_size_has_no_line_in_the_chart_of_objects(check):
    report = check("class Row: pass\nrows = []", "rows += [Row() for _ in range(100)]")

    assert {one.name for one in report._types} >= {"Row", "list"}
    assert [one.name for one in report._series if one.group == "objects"] == ["Row"]


@pytest.mark.mechanism
@pytest.mark.parametrize("ignored", [24, 30])
@pytest.mark.parametrize("options", ["-n 6", "--follow step"])
def test_ignored_holders_do_not_crowd_out_a_smaller_leak(check, ignored, options):
    logs = [f"log_{number}" for number in range(ignored)]
    stores = "; ".join(f"{name}.append(bytes(9000))" for name in logs)
    setup = (
        "; ".join(f"{name} = []" for name in [*logs, "kept"]) + f"\ndef step():\n {stores}\n kept.append(bytes(2000))"
    )

    report = check(
        setup, "for _ in range(40): step()" if "follow" in options else "step()", f"{options} --ignore log_*"
    )

    assert [(finding.path, finding.source_line.code) for finding in report.findings] == [
        ("kept[-1]", "kept.append(bytes(2000))")
    ]
    assert report.bytes_per_run == pytest.approx(2000, rel=0.1)


@pytest.mark.mechanism
@pytest.mark.parametrize(("cap", "verdict"), [("_MOST", "bounded"), ("10**12", "leak")])
def test_limit_in_a_global_of_the_storing_module_counts(check, tmp_path, monkeypatch, cap, verdict):
    source = f"""
_MOST, _cache = 512, {{}}
def put(key):
    if len(_cache) >= {cap}:
        _cache.popitem()
    _cache[key] = bytes(3000)
"""
    (tmp_path / f"capped_{verdict}.py").write_text(source, "utf-8")
    monkeypatch.syspath_prepend(tmp_path)

    report = check(f"import capped_{verdict} as capped\n_MOST = 0", "capped.put(len(capped._cache))", "-n 6")

    assert report.verdict == verdict, report
