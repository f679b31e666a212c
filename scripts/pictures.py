"""Makes the manual's pictures again, from the tour and from its own examples. It needs Chromium on the PATH."""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from lab import running_lab  # noqa: E402

tour = nbformat.read(ROOT / "notebooks" / "tour.ipynb", as_version=4)
sources = [cell.source for cell in tour.cells if cell.cell_type == "code"][:4]
with tempfile.TemporaryDirectory() as folder, running_lab(Path(folder), width=1180, height=1800, scale=1.5) as lab:
    lab.open("tour.ipynb", sources)
    lab.run_all()
    lab.page.locator(".lm-panel .lm-stage svg").first.wait_for()
    lab.page.locator(".lm-panel").screenshot(path=ROOT / "docs" / "panel.png")
    shutil.copy(Path(folder, "referrers.png"), ROOT / "docs" / "referrers.png")

    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "peak.md").read_text("utf-8"), re.DOTALL)
    lab.open("peak.ipynb", examples[:2])
    lab.run_all()
    lab.page.locator(".lm-panel .lm-peak > :first-child").first.screenshot(path=ROOT / "docs" / "peak.png")
