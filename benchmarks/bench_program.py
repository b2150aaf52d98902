"""The cost of tracing a step, how listing time grows, and the time to draw large models."""

import functools
import statistics
import tempfile
from pathlib import Path

import onnx
import torch

import sapwood as sw
from benchmarks import workloads
from benchmarks.harness import Row, compare, seconds
from sapwood.program import Block, Operator, Variable

DRAWING_SECONDS = 10


def chain(length):
    """A program of `length` operators, each with a module, a line and attributes."""
    variables = tuple(Variable(f"x{i}", dtype="float32", shape=(8, 128)) for i in range(length + 1))
    operators = tuple(
        Operator(
            "scale",
            {"X": (f"x{i}",)},
            {"Out": (f"x{i + 1}",)},
            {"by": 0.5, "axes": [0, 1]},
            module=f"layers.{i // 50}",
            file="model.py",
            line=i % 500,
        )
        for i in range(length)
    )
    return sw.Program((Block(0, -1, variables, operators),))


def traced(workload):
    _, _, step, batch = workload
    return sw.trace(step, (batch,))


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    return workloads.classifier(model, lambda output: output.logits, 2, 3, 64, 64)


def drawing(work, program):
    with tempfile.TemporaryDirectory() as folder:
        draw = functools.partial(program.draw, Path(folder, "drawing.svg"), backward=True)
        taken = statistics.median(seconds(draw) for _ in range(3))
    note = f"{taken:.2f} s for {len(program.blocks[0].operators):,} operators"
    return Row(f"Drawing {work}", f"{DRAWING_SECONDS} s", taken / DRAWING_SECONDS, limit=1, note=note)


def rows():
    torch.set_num_threads(2)
    gpt2 = _, _, step, batch = workloads.gpt2()
    yield compare("A traced GPT-2 step", lambda: traced(gpt2), "the plain step", lambda: step(batch), limit=2, pairs=15)

    short, long = chain(10_000), chain(100_000)
    ten_short = lambda: [short.listing() for _ in range(10)]  # noqa: E731
    yield compare("Listing 100,000 operators", long.listing, "10 x 10,000 operators", ten_short, limit=1.25, pairs=7)

    yield drawing("a 12-layer GPT-2 training step", traced(workloads.gpt2(layers=12, width=64)))
    yield drawing("a ResNet-50 training step", traced(resnet50()))
    densenet = Path(onnx.__file__).parent / "backend/test/data/light/light_densenet121.onnx"
    yield drawing("onnx's DenseNet-121", sw.Program.load(densenet))
