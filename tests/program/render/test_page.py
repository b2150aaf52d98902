import pytest

from tests.program.browser import chromium, in_sight, opened
from tests.program.helpers import HOSTILE, named_everywhere, program_of, traced_training


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "step.html"
    traced_training(40).draw(path, backward=True)
    return path


def test_the_file_names_no_address(path):
    assert "http" not in path.read_text().replace("http-equiv", "")


def test_pan_and_zoom(browser, path):
    with opened(browser, path) as page:
        assert in_sight(page, "#n0")
        before = page.locator("#n0").bounding_box()
        page.mouse.move(600, 400)
        page.mouse.down()
        page.mouse.move(650, 430)
        page.mouse.up()
        moved = page.locator("#n0").bounding_box()
        assert (moved["x"] - before["x"], moved["y"] - before["y"]) == pytest.approx((50, 30), abs=1)
        assert page.locator("#details").is_hidden()
        page.mouse.wheel(0, -300)
        page.wait_for_function(f"() => n0.getBoundingClientRect().width > {before['width'] * 1.5}")
        page.click("#fit")
        assert in_sight(page, "svg .graph")


def test_search_looks_inside_folds_and_a_click_gives_details(browser, path):
    with opened(browser, path) as page:
        page.click("#n0")
        assert "aten.addmm.default(self=0.0.bias, mat1=x" in page.inner_text("#details")
        page.keyboard.press("Escape")
        assert page.locator("#details").is_hidden()
        page.fill("#search", "37.0.WEIGHT.grad")
        assert (page.inner_text("#matches"), page.inner_text("#details h1")) == ("1 of 1", "37")
        assert in_sight(page, ".node.selected")
        page.fill("#search", "37.0.weight")
        page.keyboard.press("Shift+Enter")
        assert (page.inner_text("#matches"), page.inner_text("#details h1")) == ("3 of 3", "optimizer")
        page.fill("#search", "absent")
        assert page.inner_text("#matches") == "no match"
        assert "Folded to fit" in page.inner_text("footer")


def test_light_and_dark(browser, path):
    colours = "[getComputedStyle(document.body).backgroundColor, getComputedStyle(n0.querySelector('text')).fill]"
    with opened(browser, path, color_scheme="dark") as page:
        assert page.evaluate(colours) == ["rgb(18, 22, 28)", "rgb(228, 233, 240)"]
        page.click("#theme")
        assert page.evaluate(colours) == ["rgb(255, 255, 255)", "rgb(31, 41, 51)"]


def test_any_name_stays_text(browser, tmp_path):
    parts = [named_everywhere(name).blocks[0] for name in HOSTILE]
    program_of(*(part.operators[0] for part in parts), variables=[part.variables[0] for part in parts]).draw(
        tmp_path / "a.html"
    )
    with opened(browser, tmp_path / "a.html") as page:
        for name in HOSTILE:
            page.fill("#search", name)
            assert page.inner_text("#details h1") == name
        assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_an_empty_program(browser, tmp_path):
    program_of().draw(tmp_path / "a.html")
    with opened(browser, tmp_path / "a.html") as page:
        page.click("#zoom-in")
        assert "0 operators" in page.inner_text("header")
