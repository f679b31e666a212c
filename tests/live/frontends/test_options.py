"""--watch and --ignore."""

import pytest
from IPython.core.error import UsageError

import leakmagic


def watched(report):
    return report.to_dict()["watches"][0]


@pytest.mark.mechanism
def test_watch_shows_a_key_that_goes_as_another_comes(check):
    setup = "store = {'n': 0, 0: None}"
    cell = "store['n'] += 1\nstore[store['n']] = store.pop(store['n'] - 1)\nstore['tmp'] = 1\ndel store['tmp']"

    report = check(setup, cell, "-n 3 --watch store")

    rows = [(row["line"], row["change"], row["added"], row["removed"]) for row in watched(report)["lines"]]
    assert rows == [(3, 0, 1, 1), (4, 1, 1, 0), (5, -1, 0, 1)]
    assert watched(report)["values"] == [2] * 5
    assert "added 1 (5), removed 1 (4)" in str(report)


@pytest.mark.parametrize("option", ["len(table['a'])", "\"len(table['a']) + 0\"", "table['a']"])
def test_watch_of_a_number_or_a_length(check, option):
    report = check("table = {'a': []}", "table['a'].append([])", f"-n 4 --watch {option}")

    assert watched(report)["values"] == [1, 2, 3, 4, 5, 6]
    assert [(row["line"], row["change"]) for row in watched(report)["lines"]] == [(2, 1)]


@pytest.mark.parametrize(("expression", "cause"), [("nope", "NameError"), ("object()", "neither"), ("1e999", "inf")])
def test_failing_watch_says_why_and_leaves_the_check_intact(check, tmp_path, expression, cause):
    report = check("kept = []", "kept.append([])", f"-n 6 --watch {expression} --export a.html --export a.json")

    assert (report.verdict, report.findings[0].cell_line.line) == ("leak", 2)
    assert cause in str(report)
    assert leakmagic.load(tmp_path / "a.json") == report


def test_watch_that_is_no_expression_is_refused(shell):
    with pytest.raises(UsageError, match="needs an expression"):
        shell.run_cell_magic("leakcheck", "--watch len(", "pass")


def test_watch_reports_when_the_cell_raises(shell):
    shell.run_cell("left = {1, 2}")

    shell.run_cell("%%leakcheck -q -o report --watch left\nleft.pop()")

    assert watched(shell.user_ns["report"])["values"] == [1, 0]
    assert watched(shell.user_ns["report"])["lines"][0]["removed"] == 1


def test_watch_keeps_a_line_that_changes_the_value_every_few_runs(check):
    cell = "run += 1\nif run % 4 == 0: kept.append(run)\nkept.append(0)\nkept.pop()"

    report = check("kept = []; run = 0", cell, "-n 16 --watch kept")

    rare, *others = watched(report)["lines"]
    assert (rare["line"], rare["change"]) == (3, 1)
    assert [(row["line"], row["change"], row["execution"]) for row in others] == [(4, 1, 0), (5, -1, 0)]


def test_watch_says_when_a_line_last_changed_the_value(check):
    report = check("size = run = 0", "run += 1\nif run % 3 == 0: size += 1", "-n 6 --watch size")

    assert "line 3:  if run % 3 == 0: size += 1    +1, last in run 6" in str(report)


@pytest.mark.mechanism
def test_watch_in_a_loop_and_in_python(check):
    kept = []

    in_loop = check("kept = []", "for i in range(99):\n    kept.append(i)", "--loop -n 4 --watch kept")
    in_python = leakmagic.check(lambda: kept.append(0.5), runs=4, watch=[lambda: kept, lambda: sum(kept)])

    assert watched(in_loop)["values"] == watched(in_python)["values"] == [1, 2, 3, 4, 5, 6]
    assert [(row["line"], row["added"]) for row in watched(in_loop)["lines"]] == [(3, 1)]
    assert in_python.to_dict()["watches"][1]["values"][-1] == 3.0


TWO = "log = {'loss values': []}; kept = []", "log['loss values'].append(len(kept) / 7)\nkept.append(bytes(9000))"


@pytest.mark.mechanism
def test_ignored_growth_leaves_the_verdict_and_is_listed(check):
    one = check(*TWO, "-n 8 --ignore kept")
    both = check(*TWO, "--ignore kept[-1] --ignore log")

    assert (one.verdict, [finding.path for finding in one.findings]) == ("leak", ["log['loss values'][-1]"])
    assert one.bytes_per_run < 100
    assert "Ignored: kept[-1]" in str(one)
    assert (both.verdict, both.findings, both.bytes_per_run) == ("clean", (), 0)


def test_offered_patterns_can_be_pasted(check):
    offer = str(check(*TWO)).rpartition("leave it out with ")[2]

    assert check(*TWO, offer.replace(" or ", " ")).verdict == "clean"


def test_ignore_in_python_takes_one_pattern_or_several():
    kept = []

    leakmagic.assert_no_leaks(lambda: kept.append([]), ignore="kept")
    leakmagic.assert_no_leaks(lambda: kept.append([]), ignore=["other", "k*"])
    with pytest.raises(leakmagic.LeakError):
        leakmagic.assert_no_leaks(lambda: kept.append([]), ignore="k")


@pytest.mark.parametrize(
    "flags",
    [
        "--ignore “kept” --ignore \u2018log\u2019",
        "--ignore=„kept“\xa0--ignore “log[\u2018loss values\u2019]”",
    ],
)
def test_curly_quotes_are_quotes(check, flags):
    report = check(*TWO, f"-n 6 {flags}")

    assert (report.verdict, len(report._ignored)) == ("clean", 2)
    assert "matched nothing" not in str(report)


def test_pattern_that_matched_nothing_is_named(check):
    kept, patterns = [], ["kept", "kpet"]

    in_cell = check(*TWO, "-n 6 --ignore kept --ignore kpet")
    in_python = leakmagic.check(lambda: kept.append([]), runs=6, ignore=patterns)
    with leakmagic.follow(ignore=patterns) as job:
        for _ in range(60):
            kept.append(bytes(5000))
            job.tick()

    assert [one.count("matched nothing") for one in map(str, (in_cell, in_python))] == [1, 1]
    assert all("ignore, 'kpet', matched nothing" in str(one) for one in (in_cell, in_python, job.report))
