import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sapwood as sw
from sapwood.guard.samples.bisect import BUDGET, Search
from tests.guard.steps import assert_same, batch, fault, state_of, training


@given(st.integers(2, 200).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1))))
def test_the_search_is_right_or_silent_within_its_budget(drawn):
    size, guilty = drawn
    calls = []
    verdict = Search(size, lambda rows, _: calls.append(rows) or bool(guilty & set(rows))).run()
    assert len(calls) <= BUDGET
    assert verdict.rows == sorted(guilty) or (verdict.rows is None and verdict.note and len(guilty) >= min(size, 4))


@given(st.integers(2, 40).flatmap(lambda n: st.tuples(st.just(n), st.permutations(range(n)))))
def test_one_of_a_pair_is_never_blamed(drawn):
    size, order = drawn
    verdict = Search(size, lambda rows, _: set(order[:2]) <= set(rows)).run()
    assert verdict.rows is None and "rows interact" in verdict.note


@pytest.mark.parametrize(("hints", "expected"), [([4], [4]), ([1], None), ([], None)])
def test_a_row_that_its_own_copy_heals_is_named_only_if_the_origin_points_to_it(hints, expected):
    verdict = Search(6, lambda rows, _: rows.count(4) == 1, fixed=True).run(hints=hints)
    assert verdict.rows == expected and verdict.note


@pytest.mark.parametrize("bad", [[0], [63], [5, 6], [1, 30, 62]])
def test_rows_of_a_real_model_and_no_trace_of_the_search(bad):
    model, optimizer, step = training()
    before = state_of(model, optimizer)
    assert fault(sw.Guard(model, optimizer)(step), batch(*bad, rows=64)).rows == bad
    assert_same(state_of(model, optimizer), before)


def test_a_model_that_sorts_and_flattens():
    def step(x):
        return x[x[:, 0, 0].argsort()].transpose(0, 1).reshape(-1).log().sum()

    x = torch.rand(10, 3, 2) + 1
    x[7, 1, 1] = -1
    assert fault(sw.Guard([])(step), x).rows == [7]


def test_a_step_that_needs_its_batch_size():
    x = torch.ones(6, 2)
    x[4, 0] = 0
    assert fault(sw.Guard([])(lambda x: x.view(2, 3, 2).log().sum()), x).rows == [4]


def test_a_part_that_fails_for_another_reason_is_not_blamed():
    def step(x, counted):
        return x.log().sum() + x[counted].mean()

    x = torch.ones(8)
    x[6] = 0
    assert fault(sw.Guard([])(step), x, torch.arange(8) > 3).rows == [6]


def test_rows_that_interact():
    x = torch.randn(8, 3)
    x[6] = x[1]
    finding = fault(sw.Guard([])(lambda x: nn.functional.pdist(x).log().sum()), x)
    assert finding.rows is None and "rows interact" in str(finding)


@pytest.mark.parametrize("rows", [4, 64])
def test_every_row_fails(rows):
    finding = fault(sw.Guard([])(lambda x: x.log().sum()), torch.zeros(rows))
    assert finding.rows is None and "so no sample is to blame" in str(finding)


def test_ids_and_text_are_shown_as_text():
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        sample_id: torch.Tensor
        text: list

    samples = Batch(torch.tensor([1.0, 0, 1]), torch.tensor([70, 71, 72]), ["a", "b\x1b[2J\n", "c"])
    finding = fault(sw.Guard([])(lambda batch: batch.x.log().sum()), samples)
    assert finding.samples == (r"row 1 of 3: sample_id=71, text='b\x1b[2J\n'",)


def test_a_batch_that_is_only_text():
    guarded = sw.Guard([])(lambda texts: torch.tensor([float(len(text)) for text in texts]).log().sum())
    assert fault(guarded, ["one", "two", "", "four"]).rows == [2]


def test_a_pair_in_a_batch_of_two():
    pair = [torch.ones(2, 3), torch.tensor([1.0, 0])]
    assert fault(sw.Guard([])(lambda pair: (pair[0].sum(1) / pair[1]).sum()), pair).rows == [1]


def with_a_zero(*shape, at):
    return torch.ones(shape).index_put(tuple(map(torch.tensor, at)), torch.zeros(()))


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        ([[torch.ones(3, 2, 2)] * 4 + [with_a_zero(3, 2, 2, at=(1, 0, 0))]], [4]),
        (
            [[{"x": torch.ones(4), "id": 0}, {"x": with_a_zero(4, at=(3,)), "id": 1}, {"x": torch.ones(4), "id": 2}]],
            [1],
        ),
        ([with_a_zero(7, 3, 2, at=(5, 1, 0)), torch.ones(3)], [1]),
        ([torch.ones(4, 2), torch.ones(4), with_a_zero(12, 2, at=(9, 0))], [9]),
        ([[torch.ones(6, 2), with_a_zero(6, 2, at=(5, 0))]], [5]),
    ],
    ids=["images", "records", "time first", "two sizes", "two views"],
)
def test_other_layouts(arguments, rows):
    guarded = sw.Guard([])(lambda *args: sum(t.log().sum() for t in sw.tree.leaves(args) if torch.is_tensor(t)))
    assert fault(guarded, *arguments).rows == rows


def test_a_bad_input_in_a_list_of_samples_and_one_that_is_minus_inf():
    images = [torch.ones(3, 2, 2)] * 4 + [with_a_zero(3, 2, 2, at=(1, 0, 0)).reciprocal()]
    assert fault(sw.Guard([])(lambda images: torch.stack(images).sum()), images).rows == [4]
    assert fault(sw.Guard([])(lambda x: (x + x).sum()), with_a_zero(5, 2, at=(2, 1)).log()).rows == [2]


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_a_row_that_alone_fails_earlier_for_another_reason():
    assert fault(sw.Guard([])(lambda x: x.std() + x.log().sum()), with_a_zero(8, at=(5,))).rows == [5]


def training_on(model, loss, *arguments):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return fault(sw.Guard(model, optimizer)(lambda *args: (loss(*args).backward(), optimizer.step())), *arguments)


def test_a_batch_of_one_names_its_sample():
    model = nn.Linear(2, 1)
    finding = training_on(model, lambda b: model(b["x"].log()).mean(), {"id": ["elm"], "x": -torch.ones(1, 2)})
    assert finding.samples == ("row 0 of 1: id='elm'",)


@pytest.mark.parametrize("labels", [0, 5, 35])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.GRUCell])
def test_a_time_step_is_no_sample(kind, labels):
    rnn = kind(1, 3)

    def loss(x, *_):
        x = x.log()[..., None]
        return sum(map(rnn, x)).sum() if kind is nn.GRUCell else rnn(x)[0].sum()

    assert training_on(rnn, loss, with_a_zero(7, 5, at=(4, 1)), *[torch.zeros(labels)][:labels]).rows == [1]


@pytest.mark.parametrize(
    ("model", "shape"), [(nn.Linear(4, 2), (4,)), (nn.Conv2d(3, 2, 1), (3, 2, 2)), (nn.GRU(2, 2), (5, 2))], ids=str
)
@pytest.mark.parametrize("adds_a_dimension", [False, True])
def test_a_part_of_a_lone_sample_is_no_sample(model, shape, adds_a_dimension):
    x, axis = torch.ones(shape), int(isinstance(model, nn.GRU))
    x[1] = torch.nan
    finding = training_on(model, lambda x: model(x.unsqueeze(axis) if adds_a_dimension else x)[0].sum(), x)
    assert finding.phase == "input" and finding.samples == ()


def test_a_bad_row_that_is_not_among_the_arguments():
    model, other = nn.Linear(2, 1), with_a_zero(4, 2, at=(2, 0))
    finding = training_on(model, lambda x: model(x.log()).mean() + model(other.log()).mean(), torch.ones(4, 2))
    assert finding.rows is None and finding.samples == (
        "not among the arguments, since every part of them fails; at the origin, the bad values lie in row 2 of 4",
    )


@pytest.mark.parametrize("form", [torch.tensor, np.array, list])
def test_a_batch_of_indices_is_printed(form):
    model, data = nn.Linear(2, 1), with_a_zero(900, 2, at=(817, 0))
    finding = training_on(model, lambda indices: model(data[indices].log()).sum(), form([5, 817, 44, 3]))
    assert (finding.rows, finding.indices, finding.samples) == ([1], [817], ("row 1 of 4: index=817",))


@pytest.mark.parametrize("flattens", [False, True])
def test_four_bad_rows_in_640(flattens):
    model, x, bad = nn.Linear(2, 1), torch.ones(640, 3, 2), [7, 200, 411, 639]
    x[bad, 1] = 0
    assert training_on(model, lambda x: model((x.flatten(0, 1) if flattens else x).log()).sum(), x).rows == bad


@pytest.mark.parametrize("count", [2, 3, 4, 8])
@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: {"x": x}, lambda x: (x, x.sum(1))], ids=["tensor", "dict", "pair"]
)
def test_the_micro_batch_is_named(form, count):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @sw.Guard(model, optimizer)
    def step(parts):
        for part in parts:
            model(sw.tree.leaves(part)[0].log()).sum().backward()
        optimizer.step()

    finding = fault(step, [form(with_a_zero(6, 2, at=(4, 0)) + (index != 1)) for index in range(count)])
    assert finding.samples == (f"micro-batch 1 of {count}, row 4 of 6",)


@pytest.mark.parametrize(("shape", "rows"), [((16, 2), [9]), ((16,), None)])
def test_a_bad_input_with_another_number_of_rows(shape, rows):
    other = torch.ones(shape).index_fill(0, torch.tensor(9), torch.nan)
    guarded = sw.Guard([])(lambda x, y, other: (x * y).sum() + other.sum())
    assert fault(guarded, torch.ones(8, 2), torch.ones(8, 2), other).rows == rows
