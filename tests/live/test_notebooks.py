"""The notebooks run, and give the verdicts that their tags promise."""

import json
import re
import subprocess
import sys

import pytest
from support import PNG_SIGNATURE, ROOT, SHOWS_SAVED, TIMEOUT, has_torch, needs_torch, run_script, write_notebook


def execute(path, folder):
    """Run a notebook with nbclient, in another process. Return its cells, and the name of the error that ended it."""
    source = f"""
        import json, nbclient, nbformat
        notebook, error = nbformat.read({str(path)!r}, as_version=4), None
        try:
            nbclient.NotebookClient(notebook, timeout={TIMEOUT}).execute()
        except nbclient.exceptions.CellExecutionError as raised:
            error = raised.ename
        with open("executed.json", "w") as file:
            json.dump([notebook.cells, error], file)
    """
    run_script(folder, source)
    return json.loads((folder / "executed.json").read_text())


@needs_torch
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    import torch

    cells, error = execute(path, tmp_path)

    assert error is None
    checks = [cell for cell in cells if cell["source"].startswith("%%leakcheck")]
    assert checks
    for cell in checks:
        text = next(output["data"]["text/plain"] for output in cell["outputs"] if "text/html" in output.get("data", {}))
        (expected,) = (tag.removeprefix("expect-") for tag in cell["metadata"]["tags"])
        if expected == "leak-with-mkl":
            expected = "leak" if torch.backends.mkl.is_available() else "clean"
        assert text.removeprefix("MINOR ").split()[0].lower() == expected, text


@needs_torch("2.6")  # before, any kept tensor may hide memory, so what the graph saves is listed apart
def test_demo_finds_its_leaks_and_writes_its_files(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "demo.py", tmp_path]

    printed = subprocess.run(command, check=True, capture_output=True, text=True, timeout=TIMEOUT).stdout

    assert "1. history keeps an autograd graph" in printed
    assert "Fixed: history keeps an autograd graph each run." in printed
    assert "1. fit() → local 'mistakes' keeps one tuple each step" in printed
    if has_torch(SHOWS_SAVED):
        assert "+ history.append(val_loss.item())  # for the learning curve" in printed
        assert re.search(r"PEAK .*\n(.*\n){1,2} .*alive there, old and new: activations", printed)
    else:
        assert "store val_loss.item()" in printed
        assert "Not measured, since this torch does not tell: what each autograd node saves." in printed
    assert (tmp_path / "referrers.png").read_bytes().startswith(PNG_SIGNATURE)
    assert "history" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.mechanism
def test_fail_flag_fails_a_notebook(tmp_path):
    path = tmp_path / "leaky.ipynb"
    write_notebook(path, ["%load_ext leakmagic\nkept = []", "%%leakcheck --fail -n 5\nkept.append([])"])

    assert execute(path, tmp_path)[1] == "LeakError"
