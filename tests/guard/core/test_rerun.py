"""Operators that ran on an accelerator, on a machine that has none."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import sapwood as sw
from tests.guard.steps import batch, fault, training


@pytest.fixture
def rerun():
    model, optimizer, step = training()
    core = sw.Core.load(fault(sw.Guard(model, optimizer)(step), batch(3)).core_path)

    def run(operator, *args, **kwargs):
        origin = {"operator": f"aten.{operator}.default", "args": args, "kwargs": kwargs, "devices": ["npu:3"] * 20}
        return dataclasses.replace(core, contents=core.contents | {"origin": origin}).rerun_op()

    return run


@pytest.mark.parametrize(
    ("kernel", "settings"),
    [("flash", (0.0, True)), ("efficient", (None, True, 0.0, True)), ("cudnn", (None, True, 0.0, True))],
)
def test_fused_attention(rerun, kernel, settings):
    inputs = torch.randn(3, 1, 2, 5, 8).unbind()
    (output,) = rerun(f"_scaled_dot_product_{kernel}_attention", *inputs, *settings, scale=0.3)
    torch.testing.assert_close(output, F.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.3))


def test_the_backward_of_fused_attention(rerun):
    gradient, *inputs = (torch.randn(1, 2, 5, 8, requires_grad=True) for _ in range(4))
    output, scratch = F.scaled_dot_product_attention(*inputs), torch.zeros(1)
    saved = None, output, scratch, scratch, scratch, 0.0, [True, True, True, False]
    found = rerun("_scaled_dot_product_efficient_attention_backward", gradient, *inputs, *saved)
    torch.testing.assert_close(found, torch.autograd.grad(output, inputs, gradient))


def test_cudnns_batch_norm(rerun):
    x, ones, zeros = torch.randn(4, 3, 2, 2), torch.ones(3), torch.zeros(3)
    output, *_, mean, _ = rerun("cudnn_batch_norm", x, ones, zeros, zeros, ones, True, 1.0, 1e-5)
    torch.testing.assert_close((output, mean), (F.batch_norm(x, None, None, training=True), x.mean((0, 2, 3))))


def test_a_softmax_that_widens(rerun):
    x = torch.randn(4).half()
    torch.testing.assert_close(rerun("_softmax", x, 0, True), x.float().softmax(0))


def test_with_no_equivalent_it_says_what_to_do(rerun):
    with pytest.raises(
        ValueError, match=r"cudnn_grid_sampler.default, which ran on npu and has no kernel.*guard.replay"
    ):
        rerun("cudnn_grid_sampler", torch.ones(1, 1, 2, 2), torch.ones(1, 2, 2, 2))
