"""Draws a report. Nothing here touches the heap that was measured."""

from leakmagic.render import files, page, text


class Rendering:
    """What `Report` and `Finding` call to show or export themselves."""

    export = staticmethod(files.export)
    html = staticmethod(page.report_html)
    text = staticmethod(text.report_text)
