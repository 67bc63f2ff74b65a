"""Starts the system's Chromium."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def chromium():
    program = os.environ.get("SPMD_TEST_BROWSER") or next(filter(None, map(shutil.which, NAMES)), None)
    if not program:
        raise RuntimeError("The page needs Chromium to be tested. Install it, or name it in SPMD_TEST_BROWSER.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
