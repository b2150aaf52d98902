import graphlib
import itertools
import random
import re
import sys

import numpy as np
import pygraphviz
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sapwood as sw
from sapwood.cli.main import main
from sapwood.program import Block, Variable
from sapwood.program.render import drawing, graphviz
from sapwood.program.render.picture import BUDGET, picture
from sapwood.program.render.routes import route_through
from sapwood.program.render.view import View
from tests.program.helpers import (
    HOSTILE,
    ONNX_DATA,
    SAMPLES,
    layers,
    named_everywhere,
    op,
    program_of,
    svg_texts,
    traced_training,
)


def parsed(program, **options):
    return pygraphviz.AGraph(string=program.to_dot(**options))


def titles(graph, mark=""):
    return [node.attr["label"].split(r"\n")[0] for node in graph.nodes() if mark in node.attr["class"]]


@pytest.fixture(scope="module")
def forward():
    return sw.trace(layers(2), (torch.ones(2, 4),))


@pytest.fixture(scope="module")
def large():
    return traced_training(40)


@pytest.mark.parametrize(
    ("suffix", "start"),
    [(".svg", b"<?xml"), (".PNG", b"\x89PNG"), (".pdf", b"%PDF"), (".dot", b"digraph"), (".html", b"<!doctype")],
)
def test_each_format(tmp_path, forward, suffix, start):
    forward.draw(tmp_path / f"new/a{suffix}")
    assert (tmp_path / f"new/a{suffix}").read_bytes().startswith(start)


def test_kinds_of_node_look_different_and_an_undeclared_variable_appears():
    declared = [Variable("w", dtype="float16", shape=(2, 3), persistable=True), Variable("y")]
    graph = parsed(program_of(op("mul", ["w", "ghost"], ["y"]), variables=declared))
    assert {node.attr["label"] for node in graph} == {"mul", r"w\nfloat16[2, 3]", "y", r"ghost\nnot declared"}
    assert len({(node.attr["shape"], node.attr["style"]) for node in graph}) == 4
    assert len(graph.edges()) == 3


def test_modules_are_nested_clusters(forward):
    clusters = re.findall(r'^( +)graph .*label="([^"]*)".*class="module"', forward.to_dot(), re.MULTILINE)
    assert [(len(indent) // 2 - 1, name) for indent, name in clusters] == [
        (1, "0"), (2, "0.0"), (2, "0.1"), (1, "1"), (2, "1.0"), (2, "1.1"),
    ]  # fmt: skip


def test_a_variable_written_twice_is_two_nodes():
    graph = parsed(program_of(op("a", ["x"], ["y"]), op("b", ["y"], ["y"]), op("c", ["y"], ["z"])))
    label = dict(zip(graph.nodes(), titles(graph), strict=True))
    order = graphlib.TopologicalSorter({node: graph.predecessors(node) for node in graph}).static_order()
    assert [label[node] for node in order] == ["x", "a", "y", "b", "y", "c", "z"]


def test_a_body_sees_the_variables_around_it():
    graph = parsed(sw.Program.load(SAMPLES / "while_loop.v3.json"))
    assert titles(graph, "undeclared") == [] and titles(graph).count("%3") == 1


@pytest.mark.parametrize(
    ("highlight", "marked"),
    [
        (r"\.tanh\.", ["aten.tanh.default"] * 2),
        (["^input$", re.compile(r"1\.0\.bias")], ["1.0.bias", "input"]),
        (iter([r"^0\.0$"]), ["aten.addmm.default", "aten.t.default"]),
        ("absent", []),
    ],
)
def test_highlight_marks_nodes_and_their_edges(forward, highlight, marked):
    graph = parsed(forward, highlight=highlight)
    assert sorted(titles(graph, "highlight")) == marked
    for edge in graph.edges():
        assert (edge.attr["class"] == "highlight") == any(
            "highlight" in graph.get_node(end).attr["class"] for end in edge
        )


def test_depth_folds_modules_and_a_highlight_finds_the_fold(forward):
    assert sorted(titles(parsed(forward, depth=0))) == ["input", "model", "tanh_1"]
    assert sorted(titles(parsed(forward, depth=1), "fold")) == ["0", "1"]
    assert sorted(titles(parsed(forward, depth=2), "fold")) == ["0.0", "0.1", "1.0", "1.1"]
    assert titles(parsed(forward, depth=1, highlight=r"1\.0\.weight"), "highlight") == ["1"]
    assert "Folded" not in forward.to_dot(depth=1) + forward.to_dot()


def test_a_highlighted_optimizer_does_not_mark_the_edges_of_other_layers():
    graph = parsed(traced_training(3), depth=1, backward=True, highlight=r"^1\.0\.weight")
    (optimizer,) = (node for node in graph if node.attr["label"].startswith("optimizer"))
    assert "highlight" in optimizer.attr["class"]
    assert sorted(edge.attr["class"] for edge in graph.edges([optimizer])) == ["across", "across", "highlight"]


def test_backward_is_drawn_on_request():
    program = traced_training(1)
    assert not re.search("grad|backward|optimizer", program.to_dot())
    assert {"aten.tanh_backward.default", "0.0.weight.grad"} <= set(titles(parsed(program, backward=True)))


def test_a_large_step_folds_by_itself_and_says_so(tmp_path, large):
    large.draw(tmp_path / "a.svg", backward=True)
    texts = svg_texts((tmp_path / "a.svg").read_text())
    assert any(text.startswith("Folded to fit") and "at module depth 1" in text for text in texts)
    assert texts.count("39") == 2 and "optimizer" in texts
    assert "nslimit=" in large.to_dot()
    assert titles(parsed(large, depth=9)).count("aten.addmm.default") == 40


def test_a_model_without_modules_folds_at_its_narrow_places():
    names = titles(parsed(sw.Program.load(ONNX_DATA / "light/light_densenet121.onnx")))
    assert {f"conv4_{layer}" for layer in range(2, 25)} <= set(names)


def width(program, tmp_path):
    program.draw(tmp_path / "a.svg")
    return int(re.search(r'<svg width="(\d+)pt"', (tmp_path / "a.svg").read_text())[1])


@pytest.mark.parametrize("made_by", [None, "builtin.parameter"])
@pytest.mark.parametrize("count", [5, 90, 900])
def test_unused_parameters_share_one_node(tmp_path, made_by, count):
    weights = [Variable(f"aux{i}", dtype="float32", persistable=True) for i in range(count)]
    makers = [op(made_by, [], [weight.name]) for weight in weights if made_by]
    program = program_of(*makers, op("relu", ["x"], ["y"]), variables=[*weights, Variable("x"), Variable("y")])
    graph = parsed(program, highlight="^aux3$")
    assert len(graph) == 4
    assert ["unconnected" in node.attr["label"] for node in graph if "highlight" in node.attr["class"]] == [True]
    assert width(program, tmp_path) < 400


def test_a_paddle_program_with_unused_parameters_is_narrow(shared, tmp_path):
    assert width(sw.Program.load(shared / "programs/small/unused_params.json"), tmp_path) < 400


def random_program(rng, size):
    modules = [None, "", *(".".join(rng.choices("abcdef", k=rng.randint(1, 4))) for _ in range(size // 8))]
    reach, operators, module = rng.choice([2, size]), [], None
    for index in range(size):
        module = rng.choice(modules) if rng.random() < 0.3 else module
        reads = [f"v{rng.randint(index - reach, index)}" for _ in range(rng.randrange(4))]
        phase = ("forward", "backward", "optimizer")[index * 3 // size]
        operators.append(op("f", reads, [f"v{index + 1}"], module=module, phase=phase))
    return program_of(*operators, variables=[Variable(f"v{index}") for index in range(size + 1)])


@given(st.integers(0, 999), st.integers(1, 500), st.none() | st.integers(0, 4))
def test_folding_keeps_every_operator_and_makes_no_cycle(seed, size, depth):
    program = random_program(random.Random(seed), size)
    drawn = picture(program, View(depth=depth, backward=True, route=route_through(program, [size // 2])))
    assert sorted(step.position for node in drawn.nodes for step in node.steps) == list(range(size))
    assert all(a.position < b.position for node in drawn.nodes for a, b in itertools.pairwise(node.steps))
    assert [node.kind for node in drawn.nodes if "start" in node.marks] == ["operator"]
    assert depth is not None or len(drawn.nodes) <= 3 * BUDGET
    sorter = graphlib.TopologicalSorter()
    for edge in drawn.edges:
        sorter.add(edge.head, edge.tail)
    sorter.prepare()


@pytest.mark.parametrize(
    "program",
    [
        program_of(op("sum", [f"x{i}" for i in range(3000)], [f"y{i}" for i in range(3000)])),
        program_of(variables=[Variable(f"x{i}", role="input") for i in range(3000)]),
        program_of(*(op("f", phase=("forward", "backward")[i % 2]) for i in range(3000))),
        program_of(*(op("f", module="m." * 2000) for _ in range(300))),
        sw.Program((Block(0), *(Block(i, 0, operators=(op("f"),)) for i in range(1, 3000)))),
    ],
)
def test_programs_that_are_large_in_odd_ways_still_fit(program):
    graph = parsed(program, backward=True)
    assert 0 < len(graph) <= BUDGET and "Folded" in graph.graph_attr["label"]


def test_any_name_stays_text(tmp_path):
    parts = [named_everywhere(name).blocks[0] for name in [*HOSTILE, "new\nline\x00\udc80"]]
    program = program_of(*(part.operators[0] for part in parts), variables=[part.variables[0] for part in parts])
    program.draw(tmp_path / "a.svg")
    svg = (tmp_path / "a.svg").read_text()
    assert "<script" not in svg
    for name in [*HOSTILE, r"new\nline\x00\udc80"]:
        assert svg_texts(svg).count(name) == 3


def test_a_notebook_gets_the_drawing(forward):
    assert "aten.tanh.default" in svg_texts(forward._repr_svg_())


def test_without_pygraphviz_a_dot_on_the_path_is_used(tmp_path, forward, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ImportError, match="pip install 'pygraphviz>=2', or"):
        forward.draw(tmp_path / "a.svg")
    assert forward._repr_svg_() is None
    forward.draw(tmp_path / "a.dot")

    (tmp_path / "dot").write_text('#!/bin/sh\necho "$1"; /bin/cat')
    (tmp_path / "dot").chmod(0o755)
    forward.draw(tmp_path / "a.pdf")
    assert (tmp_path / "a.pdf").read_text() == "-Tpdf\n" + (tmp_path / "a.dot").read_text()


def test_a_layout_that_fails_is_tried_again_with_fewer_boxes(tmp_path, large, monkeypatch):
    def picky(dot, format):
        if len(pygraphviz.AGraph(string=dot)) > 50:
            raise graphviz.LayoutError
        return graphviz.lay_out(dot, format)

    monkeypatch.setattr(drawing, "lay_out", picky)
    large.draw(tmp_path / "a.svg", backward=True)
    assert "Graphviz could not lay out more. Folded to fit" in (tmp_path / "a.svg").read_text()


def test_only_a_very_large_drawing_gets_straight_edges(large):
    whole = parsed(traced_training(60), backward=True, depth=9)
    assert len(whole) > 500
    assert whole.graph_attr["splines"] == "line"
    assert "splines" not in large.to_dot(backward=True)


def test_numpy_integers_are_integers(forward):
    assert forward.to_dot(depth=np.int64(1), block=np.int32(0)) == forward.to_dot(depth=1, block=0)
    assert forward.listing(block=np.int64(0)) == forward.listing(block=0)


def test_the_time_is_bounded(tmp_path, forward, monkeypatch):
    monkeypatch.setattr(graphviz, "TIME_LIMIT", 0.001)
    with pytest.raises(OSError, match=r"Graphviz took over 0\.001 s; draw less"):
        forward.draw(tmp_path / "a.svg")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.jpg", {}, r"a\.jpg: expected a name that ends in one of \.svg, \.png, \.pdf, \.dot, \.html"),
        ("a.svg", {"highlight": "("}, r"regular expressions, and '\(' is not one"),
        ("a.svg", {"depth": -1}, "depth must be a number of module levels, 0 or more, or None; found -1"),
        ("a.svg", {"depth": True}, "depth must be a number of module levels, 0 or more, or None; found True"),
        ("a.svg", {"block": 1}, "from 0 to 0; found 1"),
    ],
)
def test_mistakes(tmp_path, forward, name, options, message):
    with pytest.raises(ValueError, match=message):
        forward.draw(tmp_path / name, **options)


def test_the_command(tmp_path):
    options = ["-o", tmp_path / "a.dot", "--backward", "--depth", "1", "--highlight", "relu", "--highlight", "^x$"]
    assert main(["draw", *map(str, [SAMPLES / "mlp_train.v3.json", *options])]) == 0
    expected = sw.Program.load(SAMPLES / "mlp_train.v3.json").to_dot(backward=True, depth=1, highlight=["relu", "^x$"])
    assert (tmp_path / "a.dot").read_text() == expected
