"""Stop, pressed at each stage of a check."""

import pkgutil

import pytest

import leakmagic

KEEP = "kept.append(bytes(5000))"


@pytest.fixture
def stop_in(monkeypatch):
    """Interrupts the first call of one of our functions."""

    def stop_in(name):
        owner, _, attribute = name.rpartition(".")
        owner = pkgutil.resolve_name(f"leakmagic.{owner}")
        original, pending = getattr(owner, attribute), [KeyboardInterrupt]

        def once(*args, **kwargs):
            if pending:
                raise pending.pop()
            return original(*args, **kwargs)

        once.__code__ = once.__code__.replace(co_filename=original.__code__.co_filename)
        monkeypatch.setattr(owner, attribute, once)

    return stop_in


def stopped(shell, capsys, cell):
    result = shell.run_cell(cell)
    shown = capsys.readouterr()
    assert type(result.error_in_exec) is KeyboardInterrupt
    assert ".py" not in shown.out
    assert "run_cell_magic" not in shown.out
    return shown


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "ValueError"])
@pytest.mark.parametrize(("cell", "holders"), [(KEEP, ["kept"]), ("kept = [bytes(5000)]", [])])
def test_check_that_is_cut_short_names_what_had_grown(shell, error, cell, holders):
    shell.run_cell("kept = []; run = 0")

    shell.run_cell(f"%%leakcheck -n 30 -o report\n{cell}\nrun += 1\nif run == 12: raise {error}")

    report = shell.user_ns["report"]
    assert (report.verdict, report.executions, shell.user_ns["run"]) == ("inconclusive", 12, 12)
    assert [(one._holder, round(one.bytes_per_run, -3)) for one in report.findings] == [(one, 5000) for one in holders]


@pytest.mark.parametrize(
    ("where", "flags", "verdict"),
    [
        ("engine.repeat.check.Checker.__enter__", "-n 6", "inconclusive"),
        ("engine.observer.Observer._assess", "-n 6", "inconclusive"),
        ("engine.observer.Observer._assess", "-n 6 --loop", "inconclusive"),
        ("blame.trace.Tracer._on_line", "-n 6", "inconclusive"),
        ("explain.findings.Explainer.explain", "-n 6", "inconclusive"),
        ("frontends.ipython.progress.Progress.close", "-n 6", "leak"),
        ("engine.repeat.check.build_report", "-n 6", "leak"),
        ("frontends.ipython.comparison.Comparisons.add", "-n 6", "leak"),
        ("frontends.ipython.delivery.export", "-n 6", "leak"),
        ("frontends.ipython.showing.Screen.show_report", "-n 6", "leak"),
        ("engine.follow.stepper.Stepper.finish", "--follow 3", "leak"),
    ],
)
def test_interrupt_in_our_own_work_keeps_and_shows_the_report(shell, capsys, stop_in, where, flags, verdict):
    shell.run_cell("kept = []")
    stop_in(where)

    shown = stopped(shell, capsys, f"%%leakcheck {flags} -o report --export a.json\nfor _ in range(60):\n    {KEEP}")

    report = shell.user_ns["report"]
    assert (report.verdict, report._is_live) == (verdict, False)
    assert shown.out.count(str(report)) == 1
    if "a.json was not written" in shown.err:
        shell.run_line_magic("leakexport", "a.json")
    assert leakmagic.load("a.json") == report


@pytest.mark.parametrize(
    ("where", "cell"),
    [
        ("frontends.ipython.magic.parse_options", "%%leakcheck\npass"),
        ("frontends.ipython.magic.largest_holders", "%leakwhy"),
        ("frontends.ipython.delivery.export", "%leakexport a.json"),
    ],
)
def test_interrupt_outside_a_check_is_plain(shell, check, capsys, stop_in, where, cell):
    check("", "pass", "-n 3")
    stop_in(where)

    assert "KeyboardInterrupt" in stopped(shell, capsys, cell).out


def test_interrupt_that_a_finalizer_gets_in_our_collection_is_not_lost(shell, capsys):
    shell.run_cell(
        "class Ring:\n"
        "    def __init__(self): self.me = self\n"
        "    def __del__(self):\n"
        "        if pending and run >= 4: raise pending.pop()\n"
        "run, pending = 0, [KeyboardInterrupt]"
    )

    shown = stopped(shell, capsys, "%%leakcheck -n 20\nrun += 1\nRing();")

    assert shown.out.startswith("INCONCLUSIVE  interrupted at run 4")
