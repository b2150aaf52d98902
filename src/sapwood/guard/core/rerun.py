"""Runs one recorded operator call again: on its own device if that is here, and otherwise on the CPU."""

import contextlib
import re
from typing import Any

import torch
from torch import Tensor

from sapwood import _torch, tree
from sapwood._observe.calls import Call, substituted
from sapwood._observe.sites import Site, plain
from sapwood._text import printable
from sapwood.guard.blame.attribution import same_random_state
from sapwood.guard.core.restore import kind
from sapwood.guard.replay.limits import CheckBeforeLaunch

_ATTENTION = {f"_scaled_dot_product_{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")}
_READS_FILES = {"from_file"}
_ADVICE = "replay the whole step with guard.replay(core, step)"


def rerun(origin: dict[str, Any] | None, path: str) -> Any:
    """The outputs of the `origin` of the core at `path` on copies of its arguments, and then what else it wrote."""
    if not origin or origin.get("operator") is None:
        raise ValueError(f"{path} has no operator to run again, since no operator computed the bad value; {_ADVICE}")
    operator = _pure_operator(str(origin["operator"]), path)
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
            if schema.name.removesuffix("_backward") in _ATTENTION:
                result = _attention(call.named())
            elif simpler := _torch.decomposition(operator):
                result = simpler(*args, **kwargs)
            else:
                device = printable(next((kind(name) for name in recorded if name != "cpu"), "an accelerator"))
                raise ValueError(
                    f"{path} names {origin['operator']}, which ran on {device} and has no kernel for the CPU; "
                    f"open the core on such a machine, or {_ADVICE}"
                ) from error
    returned = tree.leaves(result)
    unreturned = [tensor for tensor in call.written() if not any(tensor is other for other in returned)]
    return (*returned, *unreturned) if unreturned else result


def _pure_operator(name: str, path: str) -> Any:
    """The operator `name`, if it is one of torch's own that takes and gives tensors and does nothing else."""
    match = re.fullmatch(r"aten\.(\w+)\.(\w+)", name)
    operator = match and getattr(getattr(torch.ops.aten, match[1], None), match[2], None)
    if _torch.is_dispatched(operator):
        schema = _torch.schema(operator)
        if schema.gives_tensors and schema.name not in _READS_FILES:
            return operator
    raise ValueError(
        f"{path} names {printable(name, 80)}, which is not one of torch's pure tensor operators, so it is not run; "
        f"{_ADVICE}"
    )


def _here(name: str) -> str:
    return next((device for device in (name, f"{kind(name)}:0") if name != "cpu" and _torch.has_device(device)), "cpu")


def _lacks_kernel(error: RuntimeError) -> bool:
    words = ("not compiled with", "not supported on CPU", "not implemented for")
    return isinstance(error, NotImplementedError) or any(word in str(error) for word in words)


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
