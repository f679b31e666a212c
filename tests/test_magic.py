"""Flags, bad input, and cells as people type them."""

import json

import pytest
from IPython.core.error import UsageError

import leakmagic
from leakmagic.ipython.options import PARSER

KEEP = "kept.append(bytes(2000))"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--nope", "--nope"),
        ("--exp a.png", "--exp"),
        ("-n 1", "at least 3 runs"),
        ("-n many", "invalid int value"),
        ("-w -1", "negative"),
        ("-o 1st", "variable name"),
        ("-o class", "variable name"),
        ("--export a.jpg", "'.jpg' is unknown"),
        ("--export a", "no suffix"),
        ("--export missing/a.png", "does not exist"),
        ("--export folder.png", "is a folder"),
        ("--export 'a.png", "not closed"),
    ],
)
def test_bad_option_is_refused_before_the_cell_runs(shell, tmp_path, options, cause):
    (tmp_path / "folder.png").mkdir()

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


def test_default_count_is_short_when_clean_and_capped_when_growing(check):
    assert check("", "pass", "").executions == 7
    assert 7 < check("kept = []", KEEP, "").executions <= 60


@pytest.mark.parametrize(
    ("body", "line"),
    [
        (f"x = 1\r\n\r\n{KEEP}\r\n", 4),
        (f"\n\n  \n{KEEP}", 5),
        (f"größe = 'é\x0c'\n{KEEP}   \n\n\n", 3),
        (f"    x = 1\n    {KEEP}\n", 3),
        (f"if True:\n\t{KEEP}", 3),
        (f"%pwd\n{KEEP}", 3),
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


def test_reloading_the_extension_leaves_one_copy(shell, check):
    transformers = len(shell.input_transformers_post)

    shell.run_line_magic("reload_ext", "leakmagic")

    assert len(shell.input_transformers_post) == transformers
    assert check("", "pass", "-n 3").verdict == "clean"


def test_help_warns_of_side_effects_and_lists_every_flag(shell):
    text = shell.find_cell_magic("leakcheck").__doc__

    assert "side effects repeat" in text
    assert all(flag in text for flag in PARSER._option_string_actions)
