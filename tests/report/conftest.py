import pytest
from browser import chromium

import spmd


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield browser.new_page(viewport={"width": 1400, "height": 900})


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a file or a plan. The test fails if the page throws, complains, or fetches anything."""
    troubles = []
    listeners = {
        "pageerror": lambda error: troubles.append(error.stack),
        "console": lambda message: troubles.append(message.text),
        "request": lambda request: request.is_navigation_request() or troubles.append(request.url),
    }

    def open_it(what):
        if isinstance(what, spmd.Plan):
            what.write_html(what := tmp_path / "plan.html")
        tab.goto(what.as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_it
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert troubles == []
