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

SCRIPTS = ("base.js", "graph.js", "blocks.js", "details.js", "timeline.js", "memory.js", "search.js", "start.js")
FRAME_HEIGHT = 760


def _asset(name: str) -> str:
    return (files(__name__) / name).read_text("utf-8")


def page(view: View) -> str:
    script = "\n".join(map(_asset, SCRIPTS))
    return Template(_asset("page.html")).substitute(
        title=html.escape(title(view)),
        style=_asset("page.css"),
        # With no "<" in it, nothing in a name can end the element that holds the data.
        data=json.dumps(content(view), separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def frame(view: View) -> str:
    return framed(title(view), page(view))


def framed(name: str, text: str) -> str:
    """A page within another, or in a notebook. The frame keeps their styles and scripts apart."""
    return (
        f'<iframe title="{html.escape(name)}" sandbox="allow-scripts" srcdoc="{html.escape(text)}" '
        f'style="width:100%;height:{FRAME_HEIGHT}px;border:1px solid #8884;box-sizing:border-box"></iframe>'
    )


def outer_page(name: str, body: str) -> str:
    """One with no script of its own, which lists several plans."""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(name)}</title><style>{_asset("outer.css")}</style></head><body>
<h1>{html.escape(name)}</h1>
{body}
</body></html>
"""
