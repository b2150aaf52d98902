"""A lack of memory. Nothing is replayed, and nothing large is allocated."""

import itertools
import math
import re
import traceback
from collections import Counter
from types import FrameType
from typing import NamedTuple

from torch import Tensor, nn

from sapwood import _torch
from sapwood._observe.calls import tensors_in
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import Site, is_users
from sapwood._text import counted
from sapwood.guard.blame import raised
from sapwood.guard.explain.everyday import EverydayExplainer
from sapwood.guard.explain.evidence import padding, source
from sapwood.guard.explain.evidence.holders import Holders, HoldingVariable
from sapwood.guard.explain.evidence.usual import shape_of
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.report.diagnosis import Diagnosis, call_at, size_in_bytes

_REQUEST = re.compile(r"(?:tried|unable) to allocate ([\d.]+) ?(bytes|[KMGTP]i?B)", re.IGNORECASE)
_ROUNDING = 2 << 20
"""CUDA's allocator rounds a large request up to a multiple of this."""
_MANY_PASSES = 3
"""A step may well run its model twice, as on two views of an image. More passes in one variable are worth a word."""
_NOTABLE = 0.1
"""A holder of less than this share of all that was found is not named."""
_LARGEST_CORE = 16 << 20
"""Writing a core copies the batch and the state. Past this many bytes, that is a large allocation."""


class _Request(NamedTuple):
    """The call that asked for memory."""

    bytes: int | None
    site: Site | None
    operands: dict[int, tuple[str | None, Tensor]]
    """By id, the tensors that it was given or that its line reads, with the names that the line has for them."""


class MemoryExplainer(EverydayExplainer):
    """Says what was asked for and by which line, who holds the rest, and whether the batch was larger than usual."""

    def recognises(self, error: BaseException) -> bool:
        return _torch.is_out_of_memory(error)

    def may_write_core(self, inquiry: Inquiry) -> bool:
        training = inquiry.training
        named = (*training.named_parameters(), *training.named_buffers(), *training.named_optimizer_state())
        fields = [field.tensor for batch in inquiry.failure.witness.batches() for field in batch]
        tensors = [*(tensor for _, tensor in named), *fields]
        return sum(math.prod(shape_of(tensor)) * tensor.element_size() for tensor in tensors) <= _LARGEST_CORE

    def diagnose(self, inquiry: Inquiry, error: BaseException) -> Diagnosis | None:
        request = _request_of(error, inquiry)
        if request.bytes is None and raised.is_raised_by_hand(error):
            return None
        holders = Holders(inquiry.training, error, _device_type(error, inquiry))
        asked = "more memory" if request.bytes is None else size_in_bytes(request.bytes)
        seen: list[tuple[str, Site | None]] = []
        if operands := _operands(request):
            seen.append((f"the failing line uses {operands}", None))
        seen += _holdings(holders)
        batch = next(iter(inquiry.failure.witness.batches()), [])
        size = padding.size_of(batch, inquiry.failure.usual)
        growth = [] if size is None else [(size.text, None)]
        samples, indices = ([], None) if size is None else (size.samples, size.indices)

        keeper = _keeper(holders, request)
        if keeper is not None and (_keeps_graphs(keeper) or not samples):
            return _kept(keeper, [(f"the request that failed was for {asked}", request.site), *seen, *growth])
        origin = "the line that asked for memory"
        if request.site is not None:
            origin = call_at(request.site._replace(op=origin))
        because, fix = f"it asked for {asked}", None
        if broadcast := _broadcast(request):
            because += f", {broadcast}"
            fix = "if they should match element by element, give them the same shape, with squeeze or unsqueeze"
        elif samples:
            fix = "truncate or drop the longest samples, or batch samples of similar length together"
        return Diagnosis(origin, request.site, because, [*growth, *seen], fix, samples=samples, indices=indices)


# What was asked for


def _request_of(error: BaseException, inquiry: Inquiry) -> _Request:
    size = None
    if found := _REQUEST.search(str(error)):
        size = round(float(found[1]) * 1024 ** "BKMGTP".index(found[2][0].upper()))
    levels = list(traceback.walk_tb(error.__traceback__))
    users = [position for position, (frame, _) in enumerate(levels) if is_users(frame.f_code)]
    if not users:
        return _Request(size, None, {})
    last, line = levels[users[-1]]
    operands: dict[int, tuple[str | None, Tensor]] = {}
    for frame, _ in levels[users[-1] + 1 :]:
        operands |= {id(tensor): (None, tensor) for tensor in tensors_in(list(variables_of(frame).values()))}
    for frame, at in levels:  # under the watch, a second frame stands at the same line
        if at == line and frame.f_code.co_filename == last.f_code.co_filename:
            read = source.values_read(frame, line)
            operands |= {id(value): (name, value) for name, value in read.items() if isinstance(value, Tensor)}
    module = _module_in([frame for frame, _ in levels], inquiry)
    return _Request(size, Site("forward", "", last.f_code.co_filename, line, module), operands)


def _module_in(frames: list[FrameType], inquiry: Inquiry) -> str | None:
    prefixes = {id(module): prefix.rstrip(".") for prefix, module in inquiry.training.named_modules()}
    running = [id(variables_of(frame)["self"]) for frame in frames if frame.f_code is _torch.MODULE_CALL_CODE]
    return next((prefixes[key] for key in reversed(running) if key in prefixes), None)


def _device_type(error: BaseException, inquiry: Inquiry) -> str:
    """Tell which kind of device is full. Only the CPU's errors are MemoryErrors, or have its name in them."""
    accelerators = inquiry.training.index().accelerators
    if isinstance(error, MemoryError) or "CPU" in str(error) or not accelerators:
        return "cpu"
    return accelerators[0].type


def _operands(request: _Request) -> str:
    data = [(name, tensor) for name, tensor in request.operands.values() if not isinstance(tensor, nn.Parameter)]
    return ", ".join(f"{name or 'a tensor'} {list(shape_of(tensor))}" for name, tensor in data[:4] if shape_of(tensor))


def _broadcast(request: _Request) -> str | None:
    """Find two operands whose broadcast is larger than either, and of just the size that was asked for."""
    if request.bytes is None:
        return None
    for (_, first), (_, second) in itertools.combinations(request.operands.values(), 2):
        shapes = shape_of(first), shape_of(second)
        pairs = list(itertools.zip_longest(*map(reversed, shapes), fillvalue=1))
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            continue
        shape = [max(pair) for pair in reversed(pairs)]
        size = math.prod(shape) * max(first.element_size(), second.element_size())
        is_asked = abs(size - request.bytes) <= max(_ROUNDING, request.bytes / 100)
        if is_asked and math.prod(shape) > max(map(math.prod, shapes)):
            return f"which is the size of {list(shapes[0])} and {list(shapes[1])} broadcast to {shape}"
    return None


# Who holds the rest


def _total(holders: Holders) -> int:
    return holders.weights + holders.gradients + holders.optimizer + sum(each.bytes for each in holders.variables)


def _keeps_graphs(variable: HoldingVariable) -> bool:
    return bool(variable.name) and variable.passes >= _MANY_PASSES and variable.graph_bytes > 0


def _holdings(holders: Holders) -> list[tuple[str, Site | None]]:
    modules: Counter[str] = Counter()
    for variable in holders.variables:
        modules.update(variable.by_module)
    parts = {
        "weights": holders.weights,
        "gradients": holders.gradients,
        "optimizer state": holders.optimizer,
        "activations saved for backward": modules.total(),
        "other tensors in variables": sum(variable.own_bytes for variable in holders.variables),
    }
    texts = ["held: " + ", ".join(f"{what} {size_in_bytes(size)}" for what, size in parts.items() if size)]
    least = _NOTABLE * _total(holders)
    largest = [(name, size) for name, size in modules.most_common(3) if name and size]
    if largest and modules.total() > least:
        by_module = ", ".join(f"{name} {size_in_bytes(size)}" for name, size in largest)
        texts.append(f"activations by module: {by_module}")
    for variable in sorted(holders.variables, key=lambda each: each.own_bytes, reverse=True)[:2]:
        if variable.name and variable.own_bytes > least:
            held = counted(variable.tensors, "tensor")
            texts.append(f"{variable.name} holds {size_in_bytes(variable.own_bytes)} in {held}")
    return [(text, None) for text in texts] if _total(holders) else []


def _keeper(holders: Holders, request: _Request) -> HoldingVariable | None:
    """Find a variable that has piled up tensors or graphs: most of the memory, and more than was asked for."""
    for variable in holders.variables:
        is_most = variable.bytes > max(_total(holders) / 2, request.bytes or 0)
        if not (is_most and variable.name):
            continue
        has_many, has_graphs = variable.tensors >= _MANY_PASSES, _keeps_graphs(variable)
        is_growing = _line_that_grows(variable) is not None
        if sum((has_many, has_graphs, is_growing)) > 1:  # any one alone is also true of a healthy variable
            return variable
    return None


def _line_that_grows(variable: HoldingVariable) -> Site | None:
    return source.line_that_grows(variable.latest, variable.frame.f_code.co_filename)


def _kept(keeper: HoldingVariable, seen: list[tuple[str, Site | None]]) -> Diagnosis:
    because = f"it keeps {size_in_bytes(keeper.bytes)} alive: it holds {counted(keeper.tensors, 'tensor')}"
    fix = None
    if _keeps_graphs(keeper):
        because += f", which keep the graphs of {keeper.passes} forward passes"
        fix = "if you do not backpropagate through them, store .item() or .detach(), or compute them under no_grad"
    return Diagnosis(f"the variable {keeper.name}", _line_that_grows(keeper), because, seen, fix, leaf=keeper.name)
