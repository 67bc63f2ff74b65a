"""Times the page of a plan in Chromium, and takes its picture.

python benchmarks/page.py PAGE.html [PICTURE.png]

A time is the median of 5, from the action to the next frame drawn. The picture shows a layer and a collective.
"""

import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from browser import chromium

RUNS = 5
DRAWN = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
SEARCH = "const field = byId('search'); field.value = 'weight'; field.oninput(); field.value = ''; field.oninput()"
ACTIONS = {
    "open a layer": "document.querySelector('.fold > summary').click()",
    "pick a collective": "document.querySelector('.fold .collective').click()",
    "zoom": "byId('zoom-in').click()",
    "search": SEARCH,
}


def main(page_file, picture=None):
    seconds = {name: [] for name in ("load", *ACTIONS)}
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1320, "height": 900})
        for _ in range(RUNS):
            start = time.perf_counter()
            page.goto(Path(page_file).resolve().as_uri())
            page.evaluate(DRAWN)
            seconds["load"].append(time.perf_counter() - start)
            for name, script in ACTIONS.items():
                start = time.perf_counter()
                page.evaluate(f"() => {{ {script}; return {DRAWN} }}")
                seconds[name].append(time.perf_counter() - start)
        if picture:
            page.locator(".fold .collective", has_text="over tp").first.evaluate("(row) => row.click()")
            page.evaluate(f"() => {{ byId('zoom-all').click(); return {DRAWN} }}")
            page.screenshot(path=picture)
    print(f"{Path(page_file).stat().st_size / 2**20:.1f} MiB")
    for name, own in seconds.items():
        print(f"{name}: {statistics.median(own) * 1e3:.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
