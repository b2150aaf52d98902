"""Programs to test on, and ways to look at the results."""

import html
import re
from pathlib import Path

import onnx
import torch
from torch import nn

import sapwood as sw
from sapwood.program import Block, Operator, Variable

SAMPLES = Path(__file__).parent / "samples"
"""Small programs written by Paddle 2.6 (v2) and 3.3 (v3), each with the facts that Paddle itself reads from it."""
ONNX_DATA = Path(onnx.__file__).parent / "backend/test/data"

HOSTILE = [
    'quo"te',
    "{brace|s}",
    "back\\slash\\",
    r"\N\G\l",
    "<script>window.hacked=1</script>",
    "</script><img src=x onerror=window.hacked=1>",
    "&lt;b&gt; &amp; &#65;",
    '"]; n0 -> n1 [label="',
    "<!-- a --> <title>b</title>",
    "{{ 7 * 7 }}",
    "名前 é",
]


def program_of(*operators, variables=()):
    return sw.Program((Block(0, -1, tuple(variables), operators),))


def op(type, reads=(), writes=(), **fields):
    return Operator(type, {"X": tuple(reads)}, {"Out": tuple(writes)}, **fields)


def named_everywhere(name):
    """A program in which a type, a variable and a module are called `name`."""
    variables = [Variable(name, dtype="float32", shape=(2,), persistable=True), Variable("y")]
    return program_of(
        op(name, [name], ["y"], module=name, attributes={name: name}, file=name, line=1), variables=variables
    )


def layers(count, width=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count)))


def training_step(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def traced_training(count):
    return sw.trace(training_step(layers(count)), (torch.ones(2, 4),))


def variables(program, block=0):
    return {variable.name: variable for variable in program.blocks[block].variables}


def svg_texts(svg):
    return [html.unescape(text) for text in re.findall(r"<text[^>]*>([^<]*)</text>", svg)]
