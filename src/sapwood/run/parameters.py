"""Counting a model's parameters."""

import fnmatch
import re
from collections.abc import Iterable

from torch import nn

from sapwood._state.names import plain_name

Pattern = str | re.Pattern[str]

_WILDCARD = re.compile(r"(?<![.)\]\\])(?<!\\\w)\*")
"""A star that follows nothing that a regular expression would repeat."""
_REGEX_ONLY = re.compile(r"^\^|[$|\\()+]")


def count_parameters(
    model: nn.Module, *, exclude: Pattern | Iterable[Pattern] | None = None, trainable: bool = False
) -> int:
    """The number of values in the parameters of `model`, tied ones once.

    `exclude` leaves out the names in which a regular expression is found, or that a shell pattern such as `"aux*"`
    matches whole. A tied weight counts as long as one of its names is left. With `trainable`, frozen ones do not.

    >>> model = nn.ModuleDict({"body": nn.Linear(3, 2), "aux_head": nn.Linear(2, 1)})
    >>> count_parameters(model), count_parameters(model, exclude="aux")
    (11, 8)
    """
    patterns = [exclude] if isinstance(exclude, str | re.Pattern) else list(exclude or ())
    expressions = [_compile(pattern) for pattern in patterns]
    sizes = {}
    for qualified_name, parameter in model.named_parameters(remove_duplicate=False):
        name = plain_name(qualified_name, model)
        if any(expression.search(name) for expression in expressions) or (trainable and not parameter.requires_grad):
            continue
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"the parameter {name!r} has no size yet; run the model once first")
        sizes[id(parameter)] = parameter.numel()
    return sum(sizes.values())


def _compile(pattern: Pattern) -> re.Pattern[str]:
    if isinstance(pattern, str) and _WILDCARD.search(pattern) and not _REGEX_ONLY.search(pattern):
        return re.compile("^" + fnmatch.translate(pattern))
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"exclude: {pattern!r} is not a regular expression ({error}); see re.escape") from None
