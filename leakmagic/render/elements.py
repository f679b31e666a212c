"""The style sheet, the script and the small pieces of HTML that pages share."""

import base64
import zlib
from importlib import resources

from leakmagic.render.wording import markup


def _read(*names: str) -> str:
    return "".join(resources.files(__package__).joinpath(name).read_text(encoding="utf-8") for name in names)


STYLESHEET = f"<style>{_read('style.css')}</style>"
_CODE = _read("viewer.js", "page.js")
# A browser lets a name be defined once, and a page may also show what another release has saved.
_STARTER = f"leakmagic-{zlib.crc32(_CODE.encode()):08x}"


def started(html: str) -> str:
    """Wrap HTML so that our script makes it interactive whenever it enters a page.

    That works even in a widget, which runs no script itself.
    """
    return f"<div>{html}<{_STARTER}></{_STARTER}></div>"


def scripted(html: str) -> str:
    """Wrap HTML as `started` does, and add the script."""
    return f'{started(html)}<script>(() => {{\n"use strict";\n{_CODE}install("{_STARTER}");\n}})();</script>'


def image(svg: str, alternative: str) -> str:
    """Return the SVG as an image, since Jupyter strips inline SVG from a notebook that is not trusted."""
    return (
        f'<img alt="{markup(alternative)}" src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">'
    )
