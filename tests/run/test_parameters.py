import re

import pytest
from torch import nn

from sapwood.run import count_parameters


def model():
    sizes = {"audio": 1, "aux_head": 10, "frozen": 100, "tied": 1}
    modules = nn.ModuleDict({name: nn.Linear(1, size, bias=False) for name, size in sizes.items()})
    modules["tied"].weight = modules["audio"].weight
    modules["frozen"].requires_grad_(False)
    return modules


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 111),
        ({"trainable": True}, 11),
        *(({"exclude": p}, 101) for p in ("aux", "head", "aux*", "*head.*", "aux.*", r"^aux\w*\.", re.compile("x_h"))),
        ({"exclude": "audio"}, 111),
        ({"exclude": ["audio", "tied"]}, 110),
        ({"exclude": "module"}, 111),
    ],
)
def test_counting(options, count):
    assert count_parameters(model(), **options) == count_parameters(nn.DataParallel(model()), **options) == count


def test_counting_mistakes():
    with pytest.raises(ValueError, match=r"exclude: '\(' is not a regular expression"):
        count_parameters(model(), exclude="(")
    with pytest.raises(ValueError, match="'weight' has no size yet"):
        count_parameters(nn.LazyLinear(1))


@pytest.mark.parametrize("pattern", ["^aux_*", "aux_*head|other", r"aux_*head\.", "(aux)_*", "aux*", "*_head.*"])
def test_a_star_does_not_turn_a_regular_expression_into_a_shell_pattern(pattern):
    model = nn.ModuleDict({"body": nn.Linear(3, 2), "aux_head": nn.Linear(2, 1)})
    assert count_parameters(model, exclude=pattern) == 8
