import dataclasses
import re

import pygraphviz
import pytest
import torch
from torch import nn

import sapwood as sw
from sapwood.cli.main import main
from sapwood.guard import page
from tests.guard.history.runs import Run, spoiled
from tests.program.browser import WIDTHS, chromium, in_sight, opened, overflowing, screen
from tests.program.helpers import layers

SCRIPT = "<script>window.hacked=1</script>"


class Norm(nn.Module):
    def forward(self, x):
        return (x * x).sum(-1).sqrt()  # <b>at zero</b>


def core_of(folder, model, loss_of, *args, error=sw.NonFiniteError, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @sw.Guard(model, optimizer, core_dir=folder, **options)
    def step(first, second=None):
        optimizer.zero_grad()
        loss = loss_of(first, second)
        loss.backward()
        optimizer.step()
        return loss

    with pytest.raises(error):
        step(*args)
    return sw.Core.load(*folder.iterdir())


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), Norm())
    batch = {"x": torch.tensor([[0.0] * 4, [3.0] * 4]), SCRIPT: torch.tensor([-torch.inf, 2.5]), "split": SCRIPT}
    return core_of(tmp_path_factory.mktemp("cores"), model, lambda batch, _: model(batch["x"]).sum(), batch)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def marked(core, tmp_path, **options):
    """The label of the origin, and those of the nodes that marked edges lead to from there."""
    page.draw(core, tmp_path / "a.dot", **options)
    graph = pygraphviz.AGraph(tmp_path / "a.dot")
    onward = {}
    for edge in graph.edges():
        if edge.attr["class"] == "route":
            tail, head = edge.attr["id"].split("-")
            onward.setdefault(tail, []).append(head)
    way = [str(node) for node in graph if "start" in node.attr["class"]]
    assert len(way) == 1
    for node in way:
        way += [head for head in onward.get(node, ()) if head not in way]
    assert set(way) == {str(node) for node in graph if re.search("start|route", node.attr["class"])}
    return [graph.get_node(node).attr["label"] for node in way]


@pytest.mark.parametrize("depth", [None, 1])
def test_the_way_is_unbroken_from_origin_to_damage(core, tmp_path, depth):
    way = marked(core, tmp_path, depth=depth)
    assert way[0] == r"aten.div.Tensor\nbackward of sqrt"
    assert way[-1].startswith("0.weight.grad" if depth is None else r"0\n")


def test_the_origin_is_not_folded_away_in_a_large_step(tmp_path):
    model = layers(30)
    model[17][1].register_forward_hook(lambda module, args, output: (output - 2).log())
    core = core_of(tmp_path / "cores", model, lambda x, _: model(x).sum(), torch.ones(2, 4))
    assert marked(core, tmp_path)[0].startswith("aten.log.default")
    assert "Folded to fit" in (tmp_path / "a.dot").read_text()


def test_in_a_step_of_middling_size_only_the_modules_around_the_origin_are_open(tmp_path):
    model = nn.Sequential(layers(4), Norm())
    core = core_of(tmp_path / "cores", model, lambda x, _: model[1](model[0](x) * 0).sum(), torch.ones(2, 4))
    way = marked(core, tmp_path)
    assert way[1].startswith("sum.grad") and way[-1].startswith(r"0\n")


def test_an_input_is_the_origin(tmp_path):
    model = layers(1)
    arguments = torch.ones(2, 4), torch.full((8,), torch.nan)
    core = core_of(tmp_path / "cores", model, lambda x, y: (model(x) * y.view(2, 4)).sum(), *arguments)
    assert marked(core, tmp_path)[:2] == [r"second\nfloat32[8]", "aten.view.default"]


@pytest.mark.parametrize("depth", [None, 1])
def test_a_weight_is_the_origin(tmp_path, depth):
    model = layers(2)
    model[1][0].weight.data[0, 0] = torch.nan
    core = core_of(tmp_path / "cores", model, lambda x, _: model(x).sum(), torch.ones(2, 4))
    assert marked(core, tmp_path, depth=depth)[0] == r"1.0.weight\nfloat32[4, 4]"


def test_an_origin_without_a_name_in_the_program_is_marked_where_it_is_first_read(tmp_path):
    model = layers(1)
    model.carried = torch.full((4,), torch.nan)
    core = core_of(tmp_path / "cores", model, lambda x, _: (model(x) * model.carried).sum(), torch.ones(2, 4))
    assert marked(core, tmp_path)[0] == r"aten.mul.Tensor\nfirst read of carried"


@pytest.mark.parametrize(("depth", "title"), [(None, "0.weight.grad"), (1, "0")])
def test_the_damage_is_labelled(core, tmp_path, depth, title):
    (label,) = [label for label in marked(core, tmp_path, depth=depth) if "damage" in label]
    assert label.startswith(rf"{title}\n") and label.endswith(r"the damage:\ngradient of 0.weight")


def test_a_way_that_stops_short_leaves_the_label_on_the_gradient(tmp_path):
    model = nn.Linear(2, 1, bias=False)
    core = core_of(tmp_path / "cores", model, lambda x, _: (x * model.weight.abs()).sqrt().sum(), -torch.ones(1, 2))
    forward = tuple(p for p in core.way if core.program.blocks[0].operators[p].phase == "forward")
    page.draw(dataclasses.replace(core, way=forward[:1]), tmp_path / "a.dot")
    labels = [node.attr["label"] for node in pygraphviz.AGraph(tmp_path / "a.dot") if "damage" in node.attr["class"]]
    assert labels == [r"weight.grad\nfloat32[1, 2]\nthe damage:\ngradient of weight"]


def test_a_way_that_leaves_the_program_is_refused(core, tmp_path):
    with pytest.raises(
        ValueError, match="is damaged: its path to the damage names an operator that is not in its program"
    ):
        page.draw(dataclasses.replace(core, way=(10_000,)), tmp_path / "a.html")


def test_the_page_opens_on_the_finding(core, browser, tmp_path):
    assert main(["draw", core.path, "-o", str(tmp_path / "a.html")]) == 0
    with opened(browser, tmp_path / "a.html") as shown:
        assert shown.title() == "step 0 made NaN gradients · Sapwood"
        assert "backward of sqrt, in module 1" in shown.inner_text("#finding")
        assert shown.inner_text(".guilty").strip() == "return (x * x).sum(-1).sqrt()  # <b>at zero</b>"
        assert in_sight(shown, ".node.start")
        assert sorted(" ".join(row.split()) for row in shown.locator("#batch tbody tr").all_inner_texts()) == [
            f"{SCRIPT} float32[2] 2.5 2.5 2.5 1 -Inf",
            f"split '{SCRIPT}'",
            "x float32[2, 4] 0 1.5 3",
        ]
        assert re.search(r"other\s+float32\[2\]\s+0\s", shown.inner_text("#origin-inputs"))
        shown.locator("#way button").last.click()
        assert shown.inner_text("#details h1") == "aten.mm.default"
        assert in_sight(shown, ".node.selected")
        assert shown.evaluate("window.hacked") is None


def test_a_core_with_no_origin_has_a_page_too(browser, tmp_path):
    model = layers(1)
    arguments = lambda x, _: model(x).view(3), torch.ones(2, 4)
    core = core_of(tmp_path / "cores", model, *arguments, error=RuntimeError, dump_errors=True)
    page.draw(core, tmp_path / "a.html")
    with opened(browser, tmp_path / "a.html") as shown:
        assert "RuntimeError" in shown.inner_text("#finding")
        assert "float32[2, 4]" in shown.inner_text("#batch")
        assert shown.locator(".node.start").count() == 0


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers(2)

    def forward(self, x):
        return self.layers(x) * 0 + x * 1e30


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    """A page whose way runs through folds. The second of twelve equal layers overflows, and the third makes NaN."""
    folder, model = tmp_path_factory.mktemp("folded"), nn.Sequential(*(Scaled() for _ in range(12)))
    batch = {"x": torch.ones(2, 4), "a_name_that_is_" + "long" * 12: torch.full((2, 3, 2, 3, 2), -1.23456e-20)}
    batch["close"] = torch.tensor([-1e-30, -1.00000001e-30, torch.nan, torch.inf, -torch.inf], dtype=torch.float64)
    core = core_of(folder / "cores", model, lambda batch, _: model(batch["x"]).sum(), batch)
    page.draw(core, folder / "a.html", depth=1)
    return folder / "a.html"


@pytest.mark.parametrize("width", WIDTHS)
def test_each_stop_leads_to_its_statement(browser, folded, width):
    with opened(browser, folded, **screen(width)) as shown:
        assert in_sight(shown, ".node.start")
        kinds = set()
        for stop in shown.locator("#way button").all()[:6]:
            stop.click()
            kinds.add(shown.inner_text("#details .key"))
            operator, *_, line = re.split(r"[,\s]+", stop.inner_text())
            assert re.search(rf"(?s)aten\.{operator}\..*{line}", shown.locator(".marked").first.inner_text())
            assert in_sight(shown, ".marked", "#details") and in_sight(shown, ".node.selected")
            assert in_sight(shown, "#way [aria-current]", "#finding")
        assert kinds == {"operator", "fold"}


@pytest.mark.parametrize("width", WIDTHS)
def test_the_findings_lines_lead_to_their_nodes(browser, folded, width):
    with opened(browser, folded, **screen(width)) as shown:
        for link in [*shown.locator("dd.origin a[href]").all(), shown.locator(".guilty")]:
            link.click()
            assert in_sight(shown, ".node.start.selected")
            shown.keyboard.press("Escape")
        shown.locator("dd.then a[href]").first.click()
        assert "NaN in addmm (" in shown.inner_text("dd.then") and "aten.addmm." in shown.inner_text(".marked")
        assert shown.inner_text("#details h1") == "2"
        shown.locator("dd.then a[href]").last.click()
        assert in_sight(shown, ".node.damage.selected")


@pytest.mark.parametrize("width", [360, *WIDTHS])
def test_the_statistics_keep_all_their_columns(browser, folded, width):
    with opened(browser, folded, **screen(width)) as shown:
        assert "1 NaN, 1 +Inf, 1 -Inf" in shown.inner_text("#batch")
        assert overflowing(shown, "html, #finding, .card:has(table), tr, td, th") == 0


def test_a_backward_fault_shows_the_forward_input_first_and_says_what_the_operands_are(browser, tmp_path):
    weights = nn.ParameterList([torch.ones(2)])
    core = core_of(tmp_path, weights, lambda x, _: (weights[0] * x).sqrt().sum(), torch.tensor([0.0, 9.0]))
    page.draw(core, tmp_path / "a.html")
    with opened(browser, tmp_path / "a.html") as shown:
        assert shown.locator("#finding h2").all_text_contents()[1:3] == [
            "What sqrt was given in the forward pass",
            "The operands of div, inside the backward of sqrt",
        ]
        assert shown.inner_text("#forward-inputs tbody").split() == ["self", "float32[2]", "0", "4.5", "9"]
        assert shown.locator("#origin-inputs .remark").all_inner_texts() == [
            "sqrt.grad, the incoming gradient",
            "mul_1, made by mul in the backward pass",
        ]


@pytest.fixture(scope="module")
def diverged(tmp_path_factory):
    run = Run(core_dir=tmp_path_factory.mktemp("cores"), on_spike="skip")
    with pytest.raises(sw.NonFiniteError) as caught:
        run.train(range(41), spoiled({20: [1]}), rates={39: 1e30})
    return sw.Core.load(caught.value.core_path)


@pytest.mark.parametrize("width", [390, 1280])
def test_the_history_is_plotted(diverged, browser, tmp_path, width):
    page.draw(diverged, tmp_path / "a.html")
    with opened(browser, tmp_path / "a.html", **screen(width)) as shown:
        titles = shown.locator("#history b").all_inner_texts()
        assert titles == ["loss", "gradient norm", "learning rate", "the modules with the largest gradients"]
        losses = shown.locator("#history svg").first
        points = losses.locator(".line-1").get_attribute("d").split()
        assert len(points) == 40 and points[20] == "50,0"
        marks = [losses.locator(f".{kind}").get_attribute("d") for kind in ("skipped", "failed", "diverged")]
        assert marks == ["M50.0,0v100", "M100.0,0v100", "M100.0,0v100"]
        assert "▁" not in shown.inner_text("#finding") and shown.locator(".outcome.diverged").count() == 1
        assert not overflowing(shown, "#finding, #history")


def test_a_first_step_has_no_plot(core, tmp_path):
    page.draw(core, tmp_path / "a.html")
    assert 'id="history"' not in (tmp_path / "a.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    """The page of a blow-up near the end of a long run."""
    folder = tmp_path_factory.mktemp("late")
    run = Run(core_dir=folder / "cores", on_spike="skip")
    with pytest.raises(sw.NonFiniteError) as caught:
        run.train(range(301), spoiled({280: [1]}), rates={299: 1e30})
    page.draw(sw.Core.load(caught.value.core_path), folder / "a.html")
    return folder / "a.html"


def test_a_late_blow_up_has_a_close_up_with_numbered_marks_and_values_on_hover(late, browser):
    with opened(browser, late) as shown:
        assert shown.locator("#close-up .steps span").all_inner_texts() == ["step 260", "300", "280"]
        assert "skipped at 280" in shown.inner_text("#history")
        rates = shown.locator("#close-up svg").nth(2)
        box = rates.bounding_box()
        rates.hover(position={"x": box["width"] * 39 / 40, "y": 10})
        assert shown.inner_text("#close-up output") == "step 299\n1e+30"
        rates.hover(position={"x": box["width"] / 2, "y": 10})
        assert shown.inner_text("#close-up output") == "step 280, skipped\n0.02"
        shown.mouse.move(0, 0)
        assert shown.locator("#close-up output").is_hidden()


def test_the_way_of_a_loss_that_overflows_ends_at_the_damage(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    core = core_of(tmp_path / "cores", model, lambda x, _: model(x).square().mean(), torch.full((3, 2), 1e30))
    assert "gradient" in core.finding.then
    assert marked(core, tmp_path)[-1].endswith(r"the damage:\nthe loss")


def test_a_call_that_refuses_a_value_is_not_called_the_damage(tmp_path):
    model = nn.Embedding(3, 2)
    core = core_of(tmp_path / "cores", model, lambda x, _: model(x).sum(), torch.tensor([1, 7]), error=IndexError)
    assert marked(core, tmp_path)[0].endswith("raised IndexError")
    assert "the damage" not in (tmp_path / "a.dot").read_text()


def test_the_arrow_keys_pan_after_a_click_on_a_link(browser, folded):
    with opened(browser, folded) as shown:
        shown.locator("dd.origin a[href]").first.click()
        before = shown.locator(".node.start").bounding_box()["x"]
        shown.keyboard.press("ArrowRight")
        assert shown.locator(".node.start").bounding_box()["x"] == pytest.approx(before - 120, abs=1)


@pytest.mark.parametrize("width", [667, 740, 844])
def test_a_phone_held_sideways_leaves_the_graph_most_of_its_height(browser, folded, width):
    with opened(browser, folded, viewport={"width": width, "height": 360}, has_touch=True, is_mobile=True) as shown:
        shown.locator("dd.origin a[href]").first.click()
        assert shown.locator("#canvas").bounding_box()["height"] > 150 and in_sight(shown, ".node.selected")
        assert overflowing(shown, "html, header, #finding") == 0
