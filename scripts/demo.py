"""Run the tour without a browser, print its reports, and leave its exports in build/demo."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parent.parent


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    notebook = nbformat.read(ROOT / "notebooks" / "tour.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300).execute(cwd=str(folder))
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if "text/html" in output.get("data", {}):
                print(output["data"]["text/plain"], end="\n\n" + "-" * 80 + "\n")
    for name in ("report.html", "referrers.png"):
        print("Wrote", (folder / name).resolve(strict=True))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "build" / "demo")
