"""A plan as one self-contained HTML page. The scripts beside this file draw it from the data in `content.py`."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from importlib.resources import files
from string import Template

from spmd.report.page.content import content
from spmd.report.summary import title
from spmd.report.view import View

SCRIPTS = ("base.js", "graph.js", "blocks.js", "details.js", "charts.js", "search.js", "start.js")
FRAME_HEIGHT = 760


def page(view: View) -> str:
    def asset(name: str) -> str:
        return (files(__name__) / name).read_text("utf-8")

    script = "\n".join(map(asset, SCRIPTS))
    return Template(asset("page.html")).substitute(
        title=html.escape(title(view)),
        style=asset("page.css"),
        # With no "<" in it, nothing in a name can end the element that holds the data.
        data=json.dumps(content(view), separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def frame(view: View) -> str:
    """For a notebook: the page in a frame, which keeps its styles and scripts apart from the notebook's."""
    return (
        f'<iframe title="{html.escape(title(view))}" sandbox="allow-scripts" srcdoc="{html.escape(page(view))}" '
        f'style="width:100%;height:{FRAME_HEIGHT}px;border:1px solid #8884;resize:vertical"></iframe>'
    )
