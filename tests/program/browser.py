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
WIDTHS = [390, 1024, 1280]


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


def screen(width):
    """The options of `opened` for a phone or a desktop of that width."""
    phone = width < 500
    return {"viewport": {"width": width, "height": 740 if phone else 768}, "has_touch": phone, "is_mobile": phone}


def in_sight(page, selector, within="#canvas"):
    """Whether the first such element lies wholly in `within` and on the screen, with nothing on top of it."""
    return page.locator(selector).first.evaluate(_IN_SIGHT, within)


_IN_SIGHT = """(shape, within) => {
  const box = shape.getBoundingClientRect(), frame = document.querySelector(within);
  const inside = ({ left, top, right, bottom }) =>
    left - 1 <= box.left && top - 1 <= box.top && box.right <= right + 1 && box.bottom <= bottom + 1;
  const corners = [[box.left + 2, box.top + 2], [box.right - 2, box.bottom - 2]];
  const covered = (top) => !(frame.contains(top) && (top.closest("svg") || shape.contains(top)));
  return inside(frame.getBoundingClientRect()) && inside(new DOMRect(0, 0, innerWidth, innerHeight))
    && !corners.some((corner) => covered(document.elementFromPoint(...corner)));
}"""


def overflowing(page, selector):
    """How many such elements are wider inside than they show."""
    return page.locator(selector).evaluate_all("all => all.filter((e) => e.scrollWidth > e.clientWidth).length")
