"""Works out the `Digest` of a tensor, on its own device, a piece at a time."""

import torch
from torch import Tensor

from sapwood._tensors import dense_values
from sapwood.diff.digest import WAVES, Digest

_FREQUENCIES = (226, 288, 350, 418, 490, 566, 651, 743)
"""A logarithm times one of these overflows an int32 once in each period of a wave, 0.4 to 1.5 times in an octave. With
an odd one the wave changes sign along with x, so that x and -x cannot cancel in all eight sums."""
_SLOPES = [frequency * 4 / (512 * 0.6931) for frequency in _FREQUENCIES]
"""Of each wave against log |x|, when it runs from -1 to 1."""
_HALF_WAVE = 2.0**30
_MANTISSA = 2**23 - 1
_BITS_OF_ONE = 127 << 23

_MIXER = 0x2C1B3C6D
"""An odd number with no pattern in its bits."""
_MASKED = -9000.0
"""Attention masks add -10,000 or less. Such elements would outweigh all the others."""


def digest_of(tensor: Tensor, *, sketched: bool, scale: float = 1.0, masks: bool = False) -> Digest:
    """Digest what this rank holds of `tensor`, times `scale`. With `masks`, leave masked elements out of the sketch."""
    if tensor.layout is torch.sparse_coo:
        tensor = tensor.coalesce()
    values = dense_values(tensor)
    if values is None:
        return Digest()
    if values.is_quantized:
        values = values.dequantize()
    flat = flattened(values)
    bits = torch.zeros((), dtype=torch.int64, device=flat.device)
    pieces = flat.split(_piece_size(flat))
    # New memory for each piece would take longer than the arithmetic.
    scratch = torch.empty((2, WAVES, len(pieces[0]) if sketched else 0), dtype=torch.float32, device=flat.device)
    sums = []
    for piece in pieces:
        # Every dtype but float64 fits in float32, so equal numbers have equal bits whatever their dtype.
        exact = piece if piece.dtype is torch.float64 else piece.float()
        if scale != 1:
            exact = exact * scale
        bits += _hash(exact.contiguous().view(torch.int32))
        if sketched:
            sums.append(_sums(exact.float(), scratch[:, :, : len(piece)], masks))
    if not sketched:
        return Digest(flat.numel(), int(bits) % 2**32)
    *waves, squares, left_out = torch.stack(sums).cpu().double().sum(0).tolist()
    sketch = tuple(wave / slope for wave, slope in zip(waves, _SLOPES, strict=True))
    return Digest(flat.numel(), int(bits) % 2**32, sketch, squares, int(left_out))


def flattened(values: Tensor) -> Tensor:
    """Give the real numbers of a tensor in the order of their memory. That is a view, unless they have gaps."""
    values = values.detach()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    order = sorted(range(values.dim()), key=values.stride, reverse=True)
    return values.permute(order).reshape(-1)


def _piece_size(flat: Tensor) -> int:
    """Give a size whose temporaries stay in a CPU's cache, or that keeps an accelerator busy."""
    return 1 << 18 if flat.device.type == "cpu" else 1 << 21


def _hash(words: Tensor) -> Tensor:
    """Sum a scrambled form of each word. In a plain sum, a bit gained here and one lost there would cancel."""
    mixed = (words >> 16).bitwise_xor_(words).mul_(_MIXER)
    return mixed.bitwise_xor_(mixed >> 15).sum(dtype=torch.int32)


def _sums(piece: Tensor, scratch: Tensor, masks: bool) -> Tensor:
    """Give the sum under each wave, the sum of squares, and the count of elements that are left out."""
    left_out = piece.new_zeros(1)
    low, high = torch.stack(piece.aminmax()).tolist()
    least = _MASKED if masks else -1e18  # whose square is still finite
    if not least < low <= high < 1e18:
        is_kept = (piece > least) & (piece < 1e18)
        piece = piece.where(is_kept, 0.0)
        left_out += (~is_kept).sum()
    frequencies = torch.tensor(_FREQUENCIES, dtype=torch.int32, device=piece.device).view(WAVES, 1)
    sawtooth = torch.mul(_logarithms(piece), frequencies, out=scratch[0].view(torch.int32))
    triangle = scratch[1].copy_(sawtooth).abs_().sub_(_HALF_WAVE)
    waves = triangle.mul_(piece).sum(1) / _HALF_WAVE
    return torch.cat([waves, piece.square().sum().view(1), left_out])


def _logarithms(piece: Tensor) -> Tensor:
    """Give log2 |x| as an int32 with 23 binary places, below the sign bit. A float32 would round off too much of it."""
    bits = piece.contiguous().view(torch.int32)
    mantissas = (bits & _MANTISSA).bitwise_or_(_BITS_OF_ONE).view(torch.float32)
    return mantissas.log2_().mul_(_MANTISSA + 1).int().add_(bits & ~_MANTISSA)
