"""Stand-ins for Triton kernels, which read and write through pointers, in the Functions that libraries put them in."""

import ctypes

import numpy as np
import torch
from torch.autograd import Function


def memory(tensor):
    """A contiguous float32 tensor's values, reached with no operator."""
    assert tensor.is_contiguous() and tensor.dtype is torch.float32
    array = np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))
    return array.reshape(tensor.shape)


def launch(formula, out, *inputs):
    with np.errstate(all="ignore"):
        memory(out)[...] = formula(*map(memory, inputs))
    return out


def twice(x):
    return 2 * x


def shares(x):
    """0/0 on a row of zeros."""
    return x / np.abs(x).sum(-1, keepdims=True)


def filling(forward, backward=twice, allocate=torch.empty_like):
    """A Function whose kernels fill new tensors, as flash-attn's rotary embedding does."""

    class Fused(Function):
        @staticmethod
        def forward(ctx, x):
            return launch(forward, allocate(x), x.contiguous())

        @staticmethod
        def backward(ctx, gradient):
            gradient = gradient.contiguous()
            return launch(backward, allocate(gradient), gradient)

    return Fused


class InPlace(Function):
    """Runs no operator at all in its forward, as Liger's rotary embedding does."""

    @staticmethod
    def forward(ctx, x, formula):
        ctx.mark_dirty(x)
        return launch(formula, x, x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Product(Function):
    """Writes its gradients over the inputs that it saved, as Liger's SwiGLU does."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return launch(np.multiply, torch.empty_like(a), a, b)

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        gradient = gradient.contiguous()
        for_b = memory(a).copy()
        launch(np.multiply, a, gradient, b)
        launch(lambda g: g * for_b, b, gradient)
        return a.view(a.shape), b.view(b.shape)


class Loss(Function):
    """Sums a loss for each row, and leaves the gradient in its input, as Liger's cross entropy does."""

    @staticmethod
    def forward(ctx, x, loss_of, gradient_of):
        losses = launch(loss_of, torch.zeros(len(x)), x)
        ctx.save_for_backward(launch(gradient_of, x, x).detach())
        return losses.sum()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0], None, None


class Root(Function):
    """Has a `setup_context`. Its backward divides by its result."""

    @staticmethod
    def forward(x):
        return launch(lambda x: np.sqrt(np.abs(x)), torch.empty_like(x), x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, gradient):
        (root,) = ctx.saved_tensors
        return launch(lambda g, root: g / (2 * root), torch.empty_like(root), gradient.contiguous(), root)


class InNumpy(Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.detach().numpy())

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(2 * gradient.numpy())


class Partly(Function):
    """Copies half of its output with an operator, as flash-attn does for what it does not rotate."""

    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        out[:, 2:].copy_(x[:, 2:])
        memory(out)[:, :2] = memory(x)[:, :2]
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient
