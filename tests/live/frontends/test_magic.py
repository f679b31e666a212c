"""Flags, bad input, and cells as people type them."""

import json

import pytest
from IPython.core.error import UsageError

import leakmagic
from leakmagic.frontends.ipython.options import PARSER

KEEP = "kept.append(bytes(2000))"


@pytest.mark.mechanism
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--nope", "--nope"),
        ("-n 1", "at least 3 runs"),
        ("--export missing/a.png", "does not exist"),
        ("-h", "not run"),
    ],
)
def test_bad_option_is_refused_before_the_cell_runs(shell, options, cause):
    with pytest.raises(UsageError, match=cause):
        shell.run_cell_magic("leakcheck", options, "ran = True")

    assert "ran" not in shell.user_ns


@pytest.mark.parametrize("cell", ["", " \n\n", "# only a comment\n"])
def test_empty_cell_is_refused(shell, cell):
    with pytest.raises(UsageError, match="empty"):
        shell.run_cell_magic("leakcheck", "", cell)


@pytest.mark.parametrize(("runs", "warmup"), [(3, 0), (3, 2), (4, 1), (10, 2), (100, 5)])
@pytest.mark.parametrize("cell", ["pass", KEEP])
def test_fixed_count_is_exact(shell, check, runs, warmup, cell):
    report = check("count = 0; kept = []", f"count += 1\n{cell}", f"-n {runs} -w {warmup}")

    assert shell.user_ns["count"] == report.executions == runs + warmup
    assert report.verdict == ("leak" if cell == KEEP else "clean")


@pytest.mark.mechanism
def test_default_count_is_short_when_clean_and_capped_when_growing(check):
    assert check("", "pass", "").executions == 7
    assert 7 < check("kept = []", KEEP, "").executions <= 60


@pytest.mark.versions
@pytest.mark.parametrize(
    ("body", "line"),
    [
        (f"x = 1\r\n\r\n{KEEP}\r\n", 4),
        (f"\n\n  \n{KEEP}", 5),
        (f"größe = 'é\x0c'\n{KEEP}   \n\n\n", 3),
        (f"    x = 1\n    {KEEP}\n", 3),
        (f"if True:\n\t{KEEP}", 3),
        (f"%pwd\n{KEEP}", 3),
        (f"%%time\nx = 1\n{KEEP}", 4),
        (f"\r\n%%time \r\n\r\nx = 1\r\n{KEEP}", 6),
        (f"import os\nfrom __future__ import division\n{KEEP}", 4),
        (f"step = 0\nglobal step\n{KEEP}", 4),
    ],
)
def test_lines_are_numbered_as_the_editor_shows_them(shell, body, line):
    shell.run_cell("kept = []")

    shell.run_cell(f"%%leakcheck -n 6 -q -o report  # a comment\n{body}").raise_error()

    blamed = shell.user_ns["report"].findings[0].cell_line
    assert (blamed.line, blamed.code) == (line, KEEP)


def test_export_path_may_have_spaces_accents_and_capitals_and_survives_chdir(check, tmp_path):
    (tmp_path / "my résumés").mkdir()

    check("import os", "os.chdir('/')", '-n 3 --export "my résumés/a #1.JSON"')

    assert leakmagic.load(tmp_path / "my résumés" / "a #1.JSON").verdict == "clean"


@pytest.mark.mechanism
def test_leakexport_writes_the_last_report(shell, check, tmp_path):
    with pytest.raises(UsageError, match="no report"):
        shell.run_line_magic("leakexport", "a.json")
    report = check("kept = []", KEEP)

    shell.run_line_magic("leakexport", "a.json")

    assert json.loads((tmp_path / "a.json").read_text()) == report.to_dict()
    with pytest.raises(UsageError, match="one file name"):
        shell.run_line_magic("leakexport", "a b.json")


def test_failed_export_keeps_the_report_and_the_other_files(shell, tmp_path, capsys):
    (tmp_path / "doomed").mkdir()
    cell = "import shutil; shutil.rmtree('doomed', ignore_errors=True)"

    with pytest.raises(UsageError, match=r"a\.json was not written"):
        shell.run_cell_magic("leakcheck", "-n 3 -o report --export doomed/a.json --export b.json", cell)

    assert "CLEAN" in capsys.readouterr().out
    assert leakmagic.load(tmp_path / "b.json") == shell.user_ns["report"]


def test_nested_check_is_refused(shell):
    with pytest.raises(UsageError, match="cannot be nested"):
        shell.run_cell_magic("leakcheck", "-q", "%%leakcheck\npass")


@pytest.mark.mechanism
def test_reloading_the_extension_leaves_one_copy(shell, check):
    transformers = len(shell.input_transformers_post)

    shell.run_line_magic("reload_ext", "leakmagic")

    assert len(shell.input_transformers_post) == transformers
    assert check("", "pass", "-n 3").verdict == "clean"


def test_help_warns_of_side_effects_and_lists_every_flag(shell):
    text = shell.find_cell_magic("leakcheck").__doc__

    assert "side effects repeat" in text
    assert all(flag in text for flag in PARSER._option_string_actions)


def test_unknown_home_is_a_missing_folder(check):
    for use in (check("", "pass", "-n 3").export, leakmagic.load, lambda path: leakmagic.follow(export=path)):
        with pytest.raises(FileNotFoundError, match="~no-such-user"):
            use("~no-such-user/a.json")


def test_last_report_outlasts_a_leakwhy(shell, check):
    report = check("kept = []", "pass", "-n 3")

    shell.run_line_magic("leakwhy", "kept")

    assert shell.magics_manager.registry["LeakMagics"].last_report is report


@pytest.mark.versions
def test_report_says_that_the_cell_was_not_timed(check):
    assert "The %%time on line 2 was left out" in str(check("", "%%time\nx = 1", "-n 3"))


@pytest.mark.parametrize("magic", ["%%capture out", "%%timeit -n 1", "%%prun"])
def test_magic_that_would_hide_the_lines_is_refused(shell, magic):
    with pytest.raises(UsageError, match=f"{magic.split()[0]} on line 3 .* remove that line"):
        shell.run_cell_magic("leakcheck", "", f"\n{magic}\nran = True")

    assert "ran" not in shell.user_ns


@pytest.mark.versions
@pytest.mark.parametrize("magic", ["%time", "%timeit -n1 -r1", "%prun -q"])
def test_line_magic_is_blamed_as_typed(check, magic):
    setup = f"kept = []\ndef store():\n    {KEEP}"

    direct, deeper = (check(setup, f"{magic} {code}", "-n 5").findings[0] for code in (KEEP, "store()"))

    assert (direct.cell_line.code, direct.source_line) == (f"{magic} {KEEP}", None)
    assert (deeper.cell_line.code, deeper.source_line.code) == (f"{magic} store()", KEEP)


@pytest.mark.mechanism
def test_another_cell_magic_is_blamed_as_typed(shell, check):
    shell.user_ns["kept"] = kept = []
    shell.register_magic_function(lambda line, cell: kept.append(cell * 99), "cell", "query")

    blamed = check("", "%%query now\nselect 1\nfrom rows", "-n 5").findings[0].cell_line

    assert (blamed.line, blamed.code) == (2, "%%query now")


@pytest.mark.mechanism
def test_question_that_comes_again_says_why(check, monkeypatch):
    asked = {}
    monkeypatch.setattr("builtins.input", lambda prompt: asked.setdefault(prompt, "yes"))

    report = check("", "assert input('Sure? ') == 'yes'", "")

    first, again = asked
    assert (report.verdict, first) == ("clean", "Sure? ")
    assert again.startswith("[%%leakcheck repeats the cell")
    assert again.endswith("] Sure? ")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_written_only_to_a_terminal(shell, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)

    shell.run_cell("%%leakcheck -n 3\nimport simulated_clock; simulated_clock.sleep(1)").raise_error()

    written = capsys.readouterr().err
    assert written.startswith("leakcheck: run 1 of 5\n\rleakcheck: warming up") if is_terminal else written == ""


def test_line_that_replaces_its_own_entry_is_not_blamed(check):
    cell = "store.pop(last, None); store[last := object()] = bytes(5000)\nstore[object()] = bytes(5000)"

    assert check("store, last = {}, None", cell).findings[0].cell_line.line == 3


@pytest.mark.parametrize("options", ["", "-n 6", "-n 20"])
def test_growth_that_goes_away_under_tracing_is_not_clean(check, options):
    report = check(
        "import sys; kept = []; usual = sys.gettrace()",
        f"{KEEP}\nif sys.gettrace() is not usual: kept.clear()",
        options,
    )

    assert (report.verdict, report.findings[0]._holder) == ("inconclusive", "kept")
    assert "went away while the lines were traced" in str(report)


@pytest.mark.parametrize("size", [9, 12, 13])
def test_cache_that_levels_off_around_the_traced_run_has_not_gone_away(check, size):
    report = check("kept = []", f"{KEEP}\ndel kept[:-{size}]")

    assert report.verdict != "clean"
    assert "went away" not in str(report)
