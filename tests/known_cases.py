"""The cases with a known answer, for the live tests and for the replays. cases/README.md explains the files."""

from pathlib import Path

import tomli

FOLDER = Path(__file__).with_name("cases")
RECORDINGS = Path(__file__).with_name("replay") / "recordings"
RECORD_VARIABLE = "LEAKMAGIC_TEST_RECORDS"
"""If it is set, the live tests of the cases write the recordings."""
CASES = {path.stem: tomli.loads(path.read_text("utf-8")) for path in sorted(FOLDER.rglob("*.toml"))}
LIBRARY_CASES = {path.stem for path in FOLDER.glob("libraries/*.toml")}


def twin_of(case):
    """Return the case with its fix applied."""
    return {**case, "raises": None, **case["fixed"]}


def allowed_verdicts(name):
    """Return the verdicts that are right for a recording. A name that ends in `.fixed` is a case's repaired twin."""
    case = CASES[name.removesuffix(".fixed")]
    if name.endswith(".fixed"):
        return ("clean", "bounded") if case["verdict"] == "cycle" else ("clean", "bounded", "cycle")
    if case["verdict"] in ("clean", "bounded") and not case.get("exactly"):
        return "clean", "bounded", "cycle"
    return (case["verdict"],)
