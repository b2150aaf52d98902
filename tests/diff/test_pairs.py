"""Each pair of runs gets its right verdict, step, kind, name and line."""

import inspect

import pytest
import torch

from tests.diff import pairs
from tests.diff.harness import diff

pytestmark = pytest.mark.slow


def marked_lines(function):
    lines, first = inspect.getsourcelines(function)
    return {number for number, line in enumerate(lines, first) if line.rstrip().endswith("# cause")}


def verdict_of(name, variables=""):
    commands = [f"{variables} {pairs.__file__} {name} {side}" for side in "ab"]
    return diff(*commands, steps=pairs.PAIRS[name].steps)


def check(name, verdict):
    function = pairs.PAIRS[name]
    expected = dict(function.expected)
    if module := expected.pop("name"):
        assert f"{verdict.name}.".startswith(f"{module}."), verdict
    assert {key: getattr(verdict, key) for key in expected} == expected, verdict
    if marks := marked_lines(function):
        assert marks & {place.line for place in list(dict.fromkeys(verdict.places))[:4]}, verdict
    for words in function.says:
        assert words in str(verdict)


@pytest.mark.parametrize("name", pairs.PAIRS)
def test_the_verdict(name):
    if name == "one_rank_against_two_shards" and torch.__version__ < "2.7":
        pytest.skip("gloo's reduce_scatter sums there when asked for a mean, so FSDP2's gradients do differ")
    check(name, verdict_of(name))
