"""What Colab does otherwise than Jupyter."""

import sys
from types import ModuleType

import pytest

INSPECTOR = "google.colab._variable_inspector"


@pytest.mark.mechanism
@pytest.mark.parametrize(
    "metadata", [lambda name: {"cellId": name}, lambda name: {"colab": {"cell_id": name}}], ids=["Jupyter", "Colab"]
)
def test_cell_is_known_by_its_id_and_not_by_its_text(shell, check, metadata):
    def run(name, setup, cell):
        shell.parent_header = {"metadata": metadata(name)}
        return str(check(setup, cell, "-n 4"))

    run("first", "kept = []", "kept.append(bytes(5000))")

    assert "Fixed:" not in run("second", "", "kept.count(bytes(5000))")
    assert "Fixed: kept" in run("first", "", "pass")


@pytest.fixture
def mirror(shell, monkeypatch):
    """Makes a module of that name. The cell's `refresh()` does what the inspector's thread does on a timer."""

    def mirror(name):
        def refresh():
            vars(sys.modules[name]).clear()
            vars(sys.modules[name]).update(shell.user_ns)

        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        shell.user_ns["refresh"] = refresh

    return mirror


@pytest.mark.parametrize(("name", "is_blamed"), [(INSPECTOR, False), ("another_library", True)])
def test_variable_inspector_is_no_holder(shell, mirror, capsys, name, is_blamed):
    mirror(name)
    shell.run_cell("big = bytearray(20_000_000); refresh()").raise_error()

    for expression in ("", "big"):
        shell.run_line_magic("leakwhy", expression)
        printed = capsys.readouterr().out
        assert (name in printed) is is_blamed
        assert is_blamed or "del big" in printed


@pytest.mark.mechanism
def test_variable_inspectors_old_copy_is_no_growth_and_hides_none(check, mirror):
    mirror(INSPECTOR)
    cell = "x = bytearray(1_000_000); runs += 1\nif runs == 5: refresh()"

    assert check("runs = 0; kept = []", cell).verdict == "clean"
    assert check("", "kept.append(bytes(5000)); refresh()", "-n 5").findings[0].summary.startswith("kept keeps")
