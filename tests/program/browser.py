"""Headless Chromium, for the tests of pages."""

import contextlib
import shutil

import pytest

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextlib.contextmanager
def chromium():
    api = pytest.importorskip("playwright.sync_api")
    if not (executable := shutil.which("chromium")):
        pytest.skip("no chromium on the PATH")
    with (
        api.sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=FLAGS) as browser,
    ):
        yield browser


@contextlib.contextmanager
def opened(browser, path, **options):
    """The page at `path`. It must raise no error and ask for no other file."""
    problems = []
    with browser.new_page(**{"viewport": {"width": 1280, "height": 800}, **options}) as page:
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        yield page
    assert problems == []


def in_sight(page, selector):
    shape, canvas = page.locator(selector).first.bounding_box(), page.locator("#canvas").bounding_box()
    return all(
        canvas[start] <= shape[start] and shape[start] + shape[size] <= canvas[start] + canvas[size]
        for start, size in (("x", "width"), ("y", "height"))
    )
