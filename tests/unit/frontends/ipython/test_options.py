"""The magics' flags, as people mistype them."""

import pytest
from IPython.core.error import UsageError

from leakmagic.frontends.ipython.options import parse_export, parse_options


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
        ("--export “a.png", "not closed"),
        ("--export ~no-such-user/a.png", "no-such-user' does not exist"),
        ("--export loop.png", "leads back to itself"),
        ("--watch log[\u2018a\u2019]", "straight quotes"),
        ("-h", "(?s)not run.*--max-bytes SIZE"),
        ("-n 5 —help", "(?s)not run.*--max-bytes SIZE"),
        ("--runs 5", "--runs is not a flag: did you mean -n"),
        ("runs=5", "did you mean -n"),
        ("--warmups=1", "did you mean -w"),
        ("-watch kept", "did you mean --watch"),
        ("--max_bytes 2kB", "did you mean --max-bytes"),
        ("\u2013n 5", "not a plain hyphen: did you mean -n"),
        ("--follow —text", "not a plain hyphen: did you mean --text"),
        ("--text\u200b", r"--text\\u200b"),
    ],
)
def test_bad_option_is_refused(monkeypatch, tmp_path, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "loop.png").symlink_to("loop.png")

    with pytest.raises(UsageError, match=cause):
        parse_options(options, {})


@pytest.mark.parametrize("line", ["-h", "--help", "--export a.png", "\u2013o a.png"])
def test_leakexport_has_no_flags(line):
    with pytest.raises(UsageError, match="and no flags: %leakexport FILE"):
        parse_export(line)
