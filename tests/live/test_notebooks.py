"""The notebooks run, and give the verdicts that their tags promise."""

import re
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from support import PNG_SIGNATURE, ROOT, TIMEOUT, needs_torch


@needs_torch
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    import torch

    notebook = nbformat.read(path, as_version=4)

    NotebookClient(notebook, timeout=TIMEOUT).execute(cwd=str(tmp_path))

    checks = [cell for cell in notebook.cells if cell.source.startswith("%%leakcheck")]
    assert checks
    for cell in checks:
        text = next(out.data["text/plain"] for out in cell.outputs if "text/html" in out.get("data", {}))
        (expected,) = (tag.removeprefix("expect-") for tag in cell.metadata.tags)
        if expected == "leak-with-mkl":
            expected = "leak" if torch.backends.mkl.is_available() else "clean"
        assert text.removeprefix("MINOR ").split()[0].lower() == expected, text


@needs_torch("2.6")  # before, any kept tensor may hide memory, so what the graph saves is listed apart
def test_demo_finds_its_leaks_and_writes_its_files(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "demo.py", tmp_path]

    printed = subprocess.run(command, check=True, capture_output=True, text=True, timeout=TIMEOUT).stdout

    assert "1. history keeps an autograd graph" in printed
    assert "+ history.append(val_loss.item())  # for the learning curve" in printed
    assert "Fixed: history keeps an autograd graph each run." in printed
    assert "1. fit() → local 'mistakes' keeps one tuple each step" in printed
    assert re.search(r"PEAK .*\n(.*\n){1,2} .*alive there, old and new: activations", printed)
    assert (tmp_path / "referrers.png").read_bytes().startswith(PNG_SIGNATURE)
    assert "history" in (tmp_path / "report.html").read_text("utf-8")


def test_fail_flag_fails_a_notebook():
    sources = ["%load_ext leakmagic\nkept = []", "%%leakcheck --fail -n 5\nkept.append([])"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])

    with pytest.raises(CellExecutionError, match="LeakError"):
        NotebookClient(notebook, timeout=TIMEOUT).execute()
