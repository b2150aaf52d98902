"""Why saved states do not fit the objects that should take them."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sapwood._state.names import plain_name
from sapwood._text import listed, printable

_ELEMENTWISE = {"exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev"}
"""State that has its parameter's shape in torch's own optimizers. Others may factor or pack theirs."""


class MismatchError(ValueError):
    """Saved states do not fit their objects, which are left as they were."""

    def __init__(self, problems: list[str] | str) -> None:
        if not isinstance(problems, str):
            problems = f"the saved state does not fit, so nothing was changed: {'; '.join(problems)}"
        super().__init__(problems)


def mismatches(objects: Mapping[str, Any], live: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    """What can be told before loading `saved` into `objects`, whose own states are `live`."""
    problems = []
    for name, value in objects.items():
        if name not in saved:
            problems.append(f"no state is named {name!r}, only {_listed(list(map(repr, saved))) or 'nothing'}")
        elif isinstance(live[name], Mapping) and not isinstance(saved[name], Mapping):
            problems.append(f"{name!r} expects a dict, found {type(saved[name]).__name__}")
        else:
            problems += [f"{name!r} {problem}" for problem in _of_object(value, live[name], saved[name])]
    return problems


def is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _of_object(value: object, live: Any, saved: Any) -> Iterator[str]:
    if isinstance(value, nn.Module):
        yield from _of_keys(live, saved)
        yield from _of_shapes(value, saved)
    elif isinstance(value, Optimizer) and "param_groups" in live:
        yield from _of_optimizer(value, saved)
    elif isinstance(value, LRScheduler):
        yield from _of_kind(live, saved)


def _of_keys(live: Collection[Any], saved: Collection[Any]) -> list[str]:
    missing = [key for key in live if key not in saved]
    unexpected = [key for key in saved if key not in live]
    found = {"is missing saved values for": missing, "has no place for": unexpected}
    return [f"{words} {_listed(keys)}" for words, keys in found.items() if keys]


def _of_kind(live: Collection[Any], saved: Collection[Any]) -> list[str]:
    """Keys that differ both ways mean another class. One way, a new version of torch or a scheduler added them."""
    problems = _of_keys(live, saved)
    return problems if len(problems) == 2 else []


def _of_shapes(module: nn.Module, saved: Mapping[str, Any]) -> Iterator[str]:
    # Buffers are left to the module, since some take their size from what is loaded.
    named = {plain_name(key, module): tensor for key, tensor in module.named_parameters(remove_duplicate=False)}
    wrong = [
        f"{key} (saved {list(saved[key].shape)}, here {list(tensor.shape)})"
        for key, tensor in named.items()
        if isinstance(saved.get(key), torch.Tensor) and not nn.parameter.is_lazy(tensor)
        if saved[key].shape != tensor.shape
    ]
    if wrong:
        yield f"has another shape for {_listed(wrong)}"


def _of_optimizer(optimizer: Optimizer, saved: Mapping[str, Any]) -> Iterator[str]:
    if not {"state", "param_groups"} <= saved.keys():
        yield from _of_keys(["state", "param_groups"], saved)
        return
    here, there = ([len(g["params"]) for g in groups] for groups in (optimizer.param_groups, saved["param_groups"]))
    if here != there:
        yield f"has param_groups of {here} parameters, saved {there}"
        return
    wrong = []
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        yield from _of_kind(group, saved_group)
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            wrong += [
                f"state.{index}.{key} (saved {list(value.shape)}, here {list(parameter.shape)})"
                for key, value in saved["state"].get(index, {}).items()
                if key in _ELEMENTWISE and isinstance(value, torch.Tensor) and is_torchs_own(optimizer)
                if not nn.parameter.is_lazy(parameter) and value.shape != parameter.shape
            ]
    if wrong:
        yield f"has another shape for {_listed(wrong)}"


def _listed(names: list[Any]) -> str:
    return listed(names, 8, lambda name: printable(str(name), 200))
