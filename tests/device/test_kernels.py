"""Real Triton kernels, launched as Liger and flash-attn launch theirs. `tests/guard/blame` has stand-ins for them."""

import pytest
import torch
from torch import nn

from tests.guard.blame.front_ends import BAD_ROW, FRONT_ENDS, finding_on, normalised

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

WIDTH = 16


@pytest.fixture(autouse=True)
def _needs_cuda(request):
    if request.config.getoption("device") != "cuda" or not torch.cuda.is_available():
        pytest.skip("Triton kernels need --device cuda")


@triton.jit
def twice(out, x, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + at, 2 * tl.load(x + at))


@triton.jit
def shares(out, x, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(x + at).to(tl.float32)
    tl.store(out + at, row / tl.sum(tl.abs(row), axis=0))


def launch(kernel, out, x, rows=None):
    kernel[(rows or len(x),)](out, x, WIDTH=WIDTH)
    return out


class Fused(torch.autograd.Function):
    """Fills new tensors."""

    @staticmethod
    def forward(ctx, x, kernel):
        x = x.contiguous()
        return launch(kernel, torch.empty_like(x), x)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous()
        return launch(twice, torch.empty_like(gradient), gradient), None


class InPlace(torch.autograd.Function):
    """Writes over its input, and puts its gradient into a tensor that it has saved."""

    @staticmethod
    def forward(ctx, x, kernel):
        ctx.save_for_backward(torch.zeros_like(x))
        ctx.mark_dirty(x)
        return launch(kernel, x, x)

    @staticmethod
    def backward(ctx, gradient):
        return launch(twice, ctx.saved_tensors[0], gradient.contiguous()), None


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kernel):
        ctx.save_for_backward(x)
        return launch(twice, torch.empty_like(x), x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return launch(shares, torch.empty_like(x), x), None


class Bare(nn.Module):
    """Launches its kernel outside any Function."""

    def __init__(self, kernel, prepare):
        super().__init__()
        self.kernel, self.prepare = kernel, prepare

    def forward(self, h):
        x = self.prepare(h.detach())
        return (h * launch(self.kernel, torch.empty_like(x), x)).mean()


def finding_of(loss_of, device, front_end, dtype=torch.float32):
    x = torch.randn(8, WIDTH)
    x[BAD_ROW] = 0
    return finding_on(x.to(device, dtype), loss_of, front_end)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("function", [Fused, InPlace])
class TestAFunction:
    def test_that_passes_a_nan_on_is_no_origin(self, function, front_end, dtype, device):
        finding = finding_of(lambda h: function.apply(normalised(h), twice).mean(), device, front_end, dtype)
        assert (finding.phase, finding.op) == ("forward", "div")

    def test_that_passes_a_bad_gradient_on_is_no_origin(self, function, front_end, dtype, device):
        def loss_of(h):
            return function.apply(h + 0, twice).square().sum(1).sqrt().mean()

        assert finding_of(loss_of, device, front_end, dtype).origin == "backward of sqrt"

    def test_that_makes_a_nan_is_named(self, function, front_end, dtype, device):
        finding = finding_of(lambda h: function.apply(h + 0, shares).square().mean(), device, front_end, dtype)
        assert (finding.phase, finding.op) == ("forward", function.__name__.lower())
        assert "it was given finite tensors" in finding.because and "fill" not in finding.fix
        assert front_end == "every_op" or finding.rows == [BAD_ROW]


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_backward_kernel_that_makes_a_nan_is_named(front_end, device):
    finding = finding_of(lambda h: BadBackward.apply(h, None).mean(), device, front_end)
    assert finding.origin == "backward of badbackward"


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_kernel_outside_any_function(front_end, device):
    assert finding_of(Bare(twice, normalised), device, front_end).op == "div"
    assert finding_of(Bare(shares, torch.clone), device, front_end).op == "kernel"


def test_rows_that_a_kernel_leaves_unwritten_are_still_found(device):
    def loss_of(h):
        torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
        try:
            out = torch.empty_like(h)
        finally:
            torch.use_deterministic_algorithms(False)
        return (h * launch(twice, out, h.detach(), rows=len(h) - 1)).mean()

    finding = finding_of(loss_of, device, "decorator")
    assert finding.op == "empty_like" and "never written" in finding.because
