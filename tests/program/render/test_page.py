import pytest

from sapwood import Program
from tests.program.browser import WIDTHS, chromium, in_sight, opened, overflowing, screen
from tests.program.helpers import HOSTILE, named_everywhere, op, program_of, traced_training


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


@pytest.mark.parametrize("width", [320, 360, *WIDTHS])
def test_the_header_fits(browser, path, width):
    with opened(browser, path, **screen(width)) as page:
        page.fill("#search", "addmm")
        assert all(in_sight(page, f"#{id}", "header") for id in ("search", "matches", "zoom-out", "fit", "theme"))
        assert overflowing(page, "html, header") == 0 and page.evaluate("innerWidth") == width


@pytest.mark.parametrize("width", WIDTHS)
def test_a_node_stays_in_sight_beside_its_details(browser, path, width):
    with opened(browser, path, **screen(width)) as page:
        canvas = page.locator("#canvas").bounding_box()
        for across, down in [(0.1, 0.1), (0.9, 0.1), (0.5, 0.5), (0.1, 0.9), (0.9, 0.9)]:
            x, y = canvas["x"] + across * canvas["width"], canvas["y"] + down * canvas["height"]
            page.evaluate("() => look(middleOf(n5).x, middleOf(n5).y)")
            page.mouse.move(canvas["x"] + canvas["width"] / 2, canvas["y"] + canvas["height"] / 2)
            page.mouse.down()
            page.mouse.move(x, y)
            page.mouse.up()
            (page.touchscreen.tap if width < 500 else page.mouse.click)(x, y)
            assert in_sight(page, "#n5.selected") and in_sight(page, "#details", "body")
            page.click("#details [aria-label=Close]")
        for wanted in ["12.0.bias", "optimizer"]:
            page.fill("#search", wanted)
            assert in_sight(page, ".node.selected") and in_sight(page, "#details", "body")


def test_escape_leaves_the_search_box_and_then_ends_the_search(browser, path):
    with opened(browser, path) as page:
        page.keyboard.type("/addmm")
        page.keyboard.press("Escape")
        page.keyboard.press("0")
        assert page.input_value("#search") == "addmm" and in_sight(page, "svg .graph")
        page.keyboard.press("Escape")
        assert page.input_value("#search") == "" and page.locator(".match, .searching, #details:visible").count() == 0


@pytest.fixture(scope="module")
def long_folds(tmp_path_factory):
    """Two folds of 700 statements. Statement `i` is at line `i`."""
    path = tmp_path_factory.mktemp("page") / "folds.html"
    files = {"a": "/models/net.py", "b": "C:\\work\\resnet.py"}
    places = [{"module": module, "file": file, "line": i} for module, file in files.items() for i in range(700)]
    operators = [op("f", [f"v{i}"], [f"v{i + 1}"], **place) for i, place in enumerate(places)]
    program_of(*operators).draw(path, depth=1)
    return path


@pytest.mark.parametrize("width", WIDTHS)
def test_a_search_marks_its_statement_in_a_fold_and_scrolls_to_it(browser, long_folds, width):
    with opened(browser, long_folds, **screen(width)) as page:
        for wanted, statement in [
            ("net.py:12", "v13 = f(X=v12)"),
            ("/models/net.py:650", "v651 = f(X=v650)"),
            ("work\\ResNet.py:90", "v791 = f(X=v790)"),
            ("v1400", "v1400 = f(X=v1399)"),
        ]:
            page.fill("#search", wanted)
            assert page.inner_text("#matches") == "1 of 1"
            assert page.locator("#details .marked code").all_inner_texts() == [statement]
            assert in_sight(page, ".marked", "#details")
        for wanted, matches in [("net.py", "1 of 1"), ("net.py:", "1 of 1"), ("net.py:700", "no match")]:
            page.fill("#search", wanted)
            assert page.inner_text("#matches") == matches


def test_every_statement_of_a_long_fold_can_be_read_in_order(browser, long_folds):
    with opened(browser, long_folds) as page:
        page.fill("#search", "net.py:350")
        while page.locator("#details > button").count():
            page.locator("#details > button").first.click()
        assert page.locator("#details code").all_inner_texts() == [f"v{i + 1} = f(X=v{i})" for i in range(700)]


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


def test_a_slash_selects_the_old_search(browser, path):
    with opened(browser, path) as page:
        page.keyboard.type("/addmm")
        page.keyboard.press("Escape")
        page.keyboard.type("/relu")
        assert page.input_value("#search") == "relu"


def test_the_colours_need_no_recent_browser(path):
    assert "light-dark(" not in path.read_text(encoding="utf-8")


def test_a_node_of_an_onnx_file_is_found_by_name_and_has_its_types_inside_a_fold(browser, tmp_path):
    onnx = pytest.importorskip("onnx")
    make = onnx.helper
    nodes = [make.make_node("Relu", ["x"], ["h"], "/block/first"), make.make_node("Neg", ["h"], ["y"], "/block/second")]
    x, h, y = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 3]) for name in "xhy")
    onnx.save(make.make_model(make.make_graph(nodes, "net", [x], [y], value_info=[h])), tmp_path / "net.onnx")
    Program.load(tmp_path / "net.onnx").draw(tmp_path / "a.html", depth=1)
    with opened(browser, tmp_path / "a.html") as page:
        assert page.title().startswith("net.onnx · ") and page.inner_text(".summary").startswith("net.onnx · ")
        page.fill("#search", "second")
        assert page.inner_text("#details .key") == "fold" and page.inner_text(".marked code") == "y = Neg(X=h)"
        assert page.inner_text(".marked .types") == "float32[2, 3] → float32[2, 3]"
