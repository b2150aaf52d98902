"""The report and the roll call, with made-up ranks."""

import collections
import dataclasses

import pytest
import torch.distributed as dist

from sapwood.watching.stalls.report import describe
from sapwood.watching.stalls.roll import Roll, RollCall
from sapwood.watching.stalls.whereabouts import Whereabouts

WAITING = Whereabouts(0, ("train.py:9",), "all_reduce", "0", 7, "float [4]", in_backward=True, backward_passes=5)


def ranks(size, **odd):
    """`size` ranks that wait alike, but for those that are given as `r3={...}`."""
    return [dataclasses.replace(WAITING, rank=rank, **odd.get(f"r{rank}", {})) for rank in range(size)]


def test_a_thousand_ranks_with_one_elsewhere_and_one_gone():
    answers = ranks(1000, r417={"collective": "barrier", "in_backward": False, "lines": ("train.py:12",)})
    del answers[800]
    assert describe(answers, 1000).splitlines()[:4] == [
        "  where    rank 417: waiting in barrier at train.py:12",
        "           ranks 0-416, 418-799, 801-999: waiting in all_reduce in backward() at train.py:9",
        "           rank 800: no answer (ended, killed, frozen, or not watched)",
        "  because  the ranks call different collectives: barrier on rank 417, "
        "all_reduce in backward() on ranks 0-416, 418-799, 801-999",
    ]


def test_a_thousand_ranks_that_all_differ_fit_a_screen():
    odd = {f"r{rank}": {"lines": (f"train.py:{rank % 97}",), "shapes": f"float [{rank}]"} for rank in range(1000)}
    report = describe(ranks(1000, **odd), 1000)
    assert len(report.splitlines()) < 15 and len(report) < 2000
    assert "in 89 other places" in report and "unequal shapes" in report


@pytest.mark.parametrize(
    "odd",
    [
        {},
        {"number": 8, "shapes": "float [9]"},
        {"batches": 9, "drawn": 5},
    ],
    ids=["all alike", "another collective's shapes", "a longer loader that has not run out"],
)
def test_no_cause_is_named_without_evidence(odd):
    assert "because" not in describe(ranks(4, r1=odd), 4)


def test_without_the_store_no_rank_is_called_gone():
    report = describe(ranks(1), 4, has_store=False)
    assert "ranks 1-3: unknown" in report and "because" not in report


class Counting:
    def __init__(self):
        self.store, self.requests = dist.HashStore(), collections.Counter()

    def __getattr__(self, name):
        self.requests[name] += 1
        return getattr(self.store, name)


def test_a_roll_call_of_a_thousand_costs_the_store_three_requests_a_rank():
    store, answers = Counting(), ranks(1000)
    caller, other = Roll(lambda: store), Roll(lambda: store)
    call = caller.open(caller.latest())
    assert other.open(RollCall(0)) is None
    for answer in answers:
        other.answer(other.latest(), answer)
    assert caller.collect(call, 1000, 60, lambda _: False) == answers
    caller.close(call)
    assert other.latest() == RollCall(1, is_told=True)
    assert store.requests.total() < 3020 and store.requests["get"] == 1
    assert len(answers[-1].to_line()) < 200
