"""Runs one recorded operator call again: on its own device if that is here, and otherwise on the CPU."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sapwood import _torch, tree
from sapwood._observe.calls import Call
from sapwood._observe.sites import Site, plain
from sapwood.guard.blame.attribution import same_random_state, substituted
from sapwood.guard.core.devices import kind
from sapwood.guard.replay.limits import CheckBeforeLaunch

_ATTENTION = {f"_scaled_dot_product_{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")}


class NoKernel(Exception):
    """The operator ran on a kind of device that is not here, and nothing on the CPU does the same."""


def rerun(operator: Any, origin: dict[str, Any]) -> Any:
    """The outputs of `operator` on copies of the arguments in a core's `origin`, and then what else it wrote."""
    recorded = origin.get("devices", [])
    places = map(_here, recorded)
    args, kwargs = substituted(
        (origin["args"], origin["kwargs"]), lambda tensor: tensor.detach().to(next(places, "cpu"), copy=True)
    )
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device(_here(str(kwargs["device"])))
    schema = _torch.schema(operator)
    call = Call(0, operator, schema, args, kwargs, Site("", plain(schema.name)))
    with torch.no_grad(), same_random_state(operator, kwargs), contextlib.ExitStack() as stack:
        for here in {"cpu", *(kind(_here(name)) for name in recorded)}:
            if torch.amp.is_autocast_available(here):
                stack.enter_context(torch.autocast(here, enabled=False))
        CheckBeforeLaunch().before(call)
        try:
            result = operator(*args, **kwargs)
        except RuntimeError as error:
            if not _lacks_kernel(error):
                raise
            if (equivalent := _equivalent(call)) is None:
                raise NoKernel(next((kind(name) for name in recorded if name != "cpu"), "an accelerator")) from error
            result = equivalent()
    returned = tree.leaves(result)
    unreturned = [tensor for tensor in call.written() if not any(tensor is other for other in returned)]
    return (*returned, *unreturned) if unreturned else result


def _here(name: str) -> str:
    return next((device for device in (name, f"{kind(name)}:0") if name != "cpu" and _torch.has_device(device)), "cpu")


def _lacks_kernel(error: RuntimeError) -> bool:
    words = ("not compiled with", "not supported on CPU", "not implemented for")
    return isinstance(error, NotImplementedError) or any(word in str(error) for word in words)


def _equivalent(call: Call) -> Callable[[], Any] | None:
    if call.schema.name.removesuffix("_backward") in _ATTENTION:
        return functools.partial(_attention, call.named())
    simpler = _torch.decomposition(call.operator)
    return simpler and functools.partial(simpler, *call.args, **call.kwargs)


def _attention(named: dict[str, Any]) -> tuple[Tensor, ...]:
    """What a fused attention kernel computes, without its dropout: the output, or the gradients of the inputs."""
    inputs = query, key, value = [named[name].requires_grad_() for name in ("query", "key", "value")]
    with torch.enable_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        output = torch.nn.functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=named.get("attn_bias"),
            is_causal=named.get("is_causal", False),
            scale=named.get("scale"),
            enable_gqa=query.shape[1] != key.shape[1],
        )
    gradient = named.get("grad_out", named.get("grad_out_"))
    return (output.detach(),) if gradient is None else torch.autograd.grad(output, inputs, gradient)
