import io
import math
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import sapwood as sw
from sapwood import show as look


@pytest.fixture
def printed(capsys, monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    return lambda: capsys.readouterr().out.splitlines()


def test_lines_are_aligned_and_in_own_order(printed):
    batch = {
        "x": torch.tensor([[0.0, 1.0, math.inf], [8.0, math.nan, math.nan]]),
        "labels": np.array([1000, 1001]),
        "meta": {"id": "a", "mask": None, "loss": math.nan},
        "step": torch.tensor(7),
        "lost": torch.full((1,), -math.inf),
    }
    assert sw.show(batch) is None
    assert printed() == [
        "batch: 7 leaves, 11 values, 3 leaves not finite",
        "  x          float32  [2, 3]  cpu  [0, 8]        mean 3       std 4.36   ██     █  2 NaN, 1 +Inf",
        "  labels     int64    [2]     cpu  [1000, 1001]  mean 1000.5  std 0.707  █      █",
        "  meta.id    'a'",
        "  meta.mask  None",
        "  meta.loss  nan  1 NaN",
        "  step       int64    []      cpu  7",
        "  lost       float32  [1]     cpu  no finite values  1 -Inf",
    ]


def test_the_label_is_the_expression(printed):
    a, b = torch.ones(1), {"k": torch.ones(1)}
    sw.show(a), sw.show(b["k"] + 1)
    look(tree=a * 2)
    sw.show(
        a
        # spread over lines
        - 1
    )
    list(map(sw.show, [a]))
    exec("sw.show(a)")
    sw.show(a, "given")
    labels = [line.split("  ")[0] for line in printed()]
    assert labels == ["a", 'b["k"] + 1', "a * 2", "a - 1", "Tensor", "Tensor", "given"]


def test_a_module_shows_parameters_and_all_buffers(printed):
    model = nn.Sequential(nn.Linear(1, 1), nn.LazyLinear(1, bias=False))
    model[0].register_buffer("cache", torch.tensor(math.nan), persistent=False)
    sw.show({"net": model})
    lines = printed()[1:]
    assert [line.split()[0] for line in lines] == ["net.0.weight", "net.0.bias", "net.0.cache", "net.1.weight"]
    assert lines[2].endswith("1 NaN")


def test_a_long_tree_is_cut_but_hides_nothing_that_is_not_finite(printed):
    tree = [torch.ones(2) for _ in range(300)]
    tree[100][0], tree[200] = math.nan, math.inf
    sw.show(tree)
    lines = printed()
    assert len(lines) == 56
    assert [line.split()[:2] for line in lines[41:46]] == [
        ["...", "60"],
        ["100", "float32"],
        ["...", "99"],
        ["200", "inf"],
        ["...", "89"],
    ]


def test_a_long_list_of_plain_values_is_one_line(printed):
    losses = [0.5] * 99
    losses[40], losses[41], losses[70] = np.float32("-inf"), math.nan, math.nan
    batch = {"id": tuple(f"v{i}" for i in range(32)), "loss": losses, "size": [3, 4], "x": torch.tensor(1)}
    sw.show(batch)
    assert printed() == [
        "batch: 5 leaves, 1 value, 1 leaf not finite",
        "  id      tuple of 32: 'v0', 'v1', 'v2', ..., 'v31'",
        f"  loss    list of 99: 0.5, 0.5, 0.5, ..., 0.5; {losses[40]!r} at 40  2 NaN, 1 -Inf",
        "  size.0  3",
        "  size.1  4",
        "  x       int64  []  cpu  1",
    ]


def test_a_long_list_hides_no_tensor_and_is_not_cut_if_it_is_not_finite(printed):
    sw.show(["a"] * 9 + [torch.ones(1)])
    assert printed()[-1].split()[:2] == ["9", "float32"]
    sw.show([[10**400, None, "a", math.inf if row == 70 else 0.0, 1j] for row in range(99)])
    assert [line.split()[0] for line in printed() if line.endswith("inf at 3  1 +Inf")] == ["70"]


def test_nothing_crashes_the_display(printed):
    class Broken:
        def __repr__(self):
            raise RuntimeError

    odd = [Broken(), 10**5000, np.array(["a"]), torch.empty(2, dtype=torch.bits8), torch.empty(2, device="meta")]
    odd += [torch.tensor([1j, 2]), torch.eye(2).to_sparse(), torch.tensor([-1.7e308, 1.7e308], dtype=torch.float64)]
    sw.show(odd)
    assert len(printed()) == 1 + len(odd)
    sw.show({}, "empty")
    assert printed() == ["empty: 0 leaves, 0 values"]


@pytest.mark.parametrize("terminal", [True, False])
def test_colour_only_on_a_terminal_and_text_stays_text(printed, monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", stream)
    sw.show({"[red]\x1b[2J\n": torch.tensor([math.nan]), "s": "\x1b[2J"}, "\x1b[2J")
    assert ("\x1b[1;31m1 NaN" in stream.getvalue()) == ("\x1b" in stream.getvalue()) == terminal
    assert "\x1b[2J" not in stream.getvalue()
    assert r"[red]\x1b[2J\n" in stream.getvalue()


def test_a_stream_that_takes_only_ascii(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    sw.show({"é": torch.arange(8)})
    stream.seek(0)
    words = stream.read().splitlines()[1].split()
    assert (words[0], words[-1]) == (r"\xe9", "@@@@@@@@")


def test_a_notebook_gets_a_table(printed, monkeypatch):
    shown = []
    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=shown.append, HTML=str))
    sw.show({"<script>": torch.tensor([1, 2, math.nan]), "s": "<img>"}, "<i>")
    (html,) = shown
    assert printed() == []
    assert html.count("<tr>") == 3
    assert all(text in html for text in ("&lt;script&gt;", "&lt;img&gt;", "&lt;i&gt;", ">1 NaN<", ">[1, 2]<"))
