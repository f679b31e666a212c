"""Real JupyterLab in Chromium, for the browser tests and the README's pictures."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from support import wait_until, write_notebook

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PATIENCE_MS = 180_000


class Lab:
    def __init__(self, page, folder, url):
        self.page, self.folder, self._url = page, folder, url

    def open(self, name, sources=None):
        if sources is not None:
            write_notebook(self.folder / name, sources)
        self.page.goto(self._url.format(name) + "&reset")
        self.page.locator(".jp-Notebook .jp-Cell").first.wait_for()
        self.page.wait_for_function("window.jupyterapp?.commands.hasCommand('notebook:run-all-cells')")
        self.command("application:toggle-left-area")

    @contextlib.contextmanager
    def another_tab(self):
        """On the same server, with a workspace of its own."""
        with self.page.context.new_page() as page:
            yield Lab(page, self.folder, self._url.replace("/lab/", f"/lab/workspaces/{secrets.token_hex(4)}/"))

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, args]) => window.jupyterapp.commands.execute(name, args).then(() => {})", [name, arguments]
        )

    def run_all(self):
        self.page.wait_for_function(
            "window.jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        self.command("notebook:run-all-cells")

    def execute(self, code):
        """In the notebook's kernel, outside any cell. Returns whether it succeeded."""
        script = """code => window.jupyterapp.shell.currentWidget.sessionContext.session.kernel
            .requestExecute({code}).done.then(reply => reply.content.status == 'ok')"""
        return self.page.evaluate(script, code)

    def use_theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_function(f"document.body.dataset.jpThemeName == 'JupyterLab {name}'")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")


def _write_settings(folder):
    settings = {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        path = folder / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))


def _port_of(server, runtime):
    """Return the server's port, or None until it listens. If the port that we offered was taken, it chose another."""
    assert server.poll() is None, "JupyterLab ended as it started"
    with contextlib.suppress(OSError, ValueError):
        port = json.loads((runtime / f"jpserver-{server.pid}.json").read_text())["port"]
        with socket.create_connection(("127.0.0.1", port)):
            return port
    return None


@contextlib.contextmanager
def running_lab(folder: Path, width=1280, height=1400, scale=1):
    from playwright.sync_api import sync_playwright

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token, home = secrets.token_hex(), folder / ".jupyter"
    _write_settings(home)
    names = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
        "IPYTHONDIR",
    )
    environment = {**os.environ, **dict.fromkeys(names, str(home)), "JUPYTER_TOKEN": token}
    options = [f"--port={port}", "--ip=127.0.0.1", "--no-browser", "--allow-root", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            port = wait_until(lambda: _port_of(server, home))
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=CHROMIUM)
                context = browser.new_context(viewport={"width": width, "height": height}, device_scale_factor=scale)
                context.set_default_timeout(PATIENCE_MS)
                yield Lab(context.new_page(), folder, f"http://127.0.0.1:{port}/lab/tree/{{}}?token={token}")
        finally:
            server.terminate()
