import functools
import math
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import sapwood as sw
from sapwood.cli.main import main
from tests.guard.steps import ORIGIN, assert_same, batch, origin, state_of, training
from tests.watching import loops
from tests.watching.loops import line_of

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom", "ignore:.*use of fork")

ROOT_OF_ZERO = [
    loops.by_hand,
    loops.without_modules,
    loops.functional,
    loops.with_closure,
    loops.checkpointed,
    functools.partial(loops.checkpointed, reentrant=True),
    loops.returning_a_distribution,
    loops.recurrent,
    loops.with_a_loss_in_an_attribute,
    loops.with_features_from_a_hook,
    loops.updating_inside_backward,
]


def failure(loop, *args, raises=sw.NonFiniteError, **options):
    with pytest.raises(raises) as caught, sw.watch(**options) as guard:
        loop(*args)
    (finding,) = guard.findings
    assert raises is sw.NonFiniteError or str(finding) in caught.value.__notes__[-1]
    return finding


@pytest.mark.parametrize("loop", ROOT_OF_ZERO)
def test_any_way_to_update(loop):
    finding = failure(loop, True)
    assert (finding.step, finding.op, finding.rows, finding.weights) == (2, "sqrt", [4], "intact")
    assert ".sqrt()" in line_of(finding)
    with sw.watch(on_fault="skip", core_dir=None) as guard:
        trained = loop(True)
    assert len(guard.findings) == 1 and all(p.isfinite().all() for model in trained for p in model.parameters())


@pytest.mark.parametrize("loader", [{}, {"num_workers": 2}])
def test_a_nan_pixel_under_shuffling_is_named_by_its_index(loader):
    finding = failure(functools.partial(loops.autoencoder, **loader), True, raises=RuntimeError)
    assert (finding.phase, finding.leaf, finding.error, finding.indices) == ("input", "data", "RuntimeError", [37])
    assert "dataset index 37" in str(finding)
    assert sw.Core.load(finding.core_path).kwargs["data"][finding.rows[0], 1].isnan()


def test_a_step_along_the_gradients_before_the_update_is_stopped():
    finding = failure(loops.sharpness_aware, True)
    assert (finding.step, finding.op, finding.rows, finding.weights) == (2, "sqrt", [4], "intact")


@pytest.mark.parametrize(
    "prepared",
    [
        lambda batches: ((x / 255 - 0.5, y) for x, y in batches),
        lambda batches: ((x[y.argsort()], y.sort().values) for x, y in batches),
        lambda batches: ((x[y > 0], y[y > 0]) for x, y in batches),
        lambda batches: ((x[at : at + 4], y[at : at + 4]) for x, y in batches for at in (0, 4)),
        lambda batches: ((x[:, :].clone(), y) for x, y in batches),
        list,
    ],
    ids=["normalised", "sorted", "filtered", "halved", "sliced", "cached"],
)
def test_the_index_is_that_of_the_sample_whatever_the_loop_does_to_its_batch(prepared):
    model, optimizer, _ = training(model=nn.Linear(4, 2))

    def loop():
        batches = prepared(DataLoader(loops.pixels(True), 8, shuffle=True))
        for x, y in batches:
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    finding = failure(loop)
    assert finding.indices == [37] and "micro-batch" not in str(finding)


def test_no_index_is_named_when_the_collate_function_sorts():
    def by_label(samples):
        return torch.utils.data.default_collate(sorted(samples, key=lambda sample: sample[1]))

    finding = failure(functools.partial(loops.autoencoder, collate_fn=by_label), True, raises=RuntimeError)
    assert len(finding.rows) == 1 and finding.indices is None


def test_lbfgs():
    finding = failure(loops.with_closure, True, functools.partial(torch.optim.LBFGS, max_iter=2))
    assert (finding.step, finding.op, finding.weights) == (2, "sqrt", "intact")


def test_a_graph_from_before_the_last_update():
    finding = failure(loops.gan, True)
    assert (finding.step, finding.phase, finding.op) == (5, "backward", "sqrt")
    assert "gradient of generator.0.weight" in finding.then


def test_a_token_out_of_range_in_a_batch_that_was_fetched_ahead():
    finding = failure(loops.language, True, raises=IndexError)
    assert (finding.op, finding.module, finding.rows) == ("embedding", "tokens", [2]) and "77" in finding.because


@pytest.mark.parametrize("length", [24, 400])
def test_a_nan_reward_that_hurts_only_a_later_minibatch(length):
    finding = failure(loops.policy, "reward", length)
    assert finding.step == 2 * length // 8 - 1 and line_of(finding) == "rewards[t] = torch.tensor(reward)"


def test_a_minibatch_of_one():
    finding = failure(loops.policy, "minibatch")
    assert (finding.step, finding.op, finding.module) == (3, "std", None) and finding.indices is None


def test_a_nan_that_becomes_an_index_late_in_a_long_step():
    model = nn.Linear(4, 5)

    def loop(rewards):
        bins, target = (rewards / rewards).floor(), torch.zeros(100, 5)
        for row in range(100):
            target[row].index_add_(0, bins[row].long(), torch.ones(1))
        (model(torch.ones(100, 4)) * target).sum().backward()

    finding = failure(loop, (torch.arange(100.0) - 90)[:, None], raises=IndexError)
    assert (finding.op, finding.error) == ("div", "IndexError")


def test_a_batch_in_a_variable_keeps_its_indices():
    model, optimizer, _ = training(model=nn.Linear(4, 1))

    def loop():
        for x in DataLoader(torch.arange(32.0)[:, None].expand(32, 4).sub(19).reciprocal(), 8, shuffle=True):
            model(torch.autograd.Variable(x.type(torch.FloatTensor))).sum().backward()
            optimizer.step()

    assert failure(loop).indices == [19]


@pytest.mark.parametrize("clears", ["model", "optimizer"])
@pytest.mark.parametrize("bad", [2, 4])
def test_a_loop_that_leaves_out_a_bad_batch_by_itself_is_not_stopped(clears, bad):
    def loop():
        torch.manual_seed(0)
        model, optimizer, _ = training(model=nn.Linear(4, 1, bias=False))
        for step in range(5):
            (model if clears == "model" else optimizer).zero_grad()
            (loss := model(torch.randn(3, 4) * (step != bad)).square().log().mean()).backward()
            if math.isfinite(loss.item()):
                optimizer.step()
        return model, optimizer

    with sw.watch(core_dir=None) as guard:
        watched, _optimizer = loop()
    assert torch.equal(watched.weight, loop()[0].weight)
    assert [(finding.op, finding.survived) for finding in guard.findings] == [("log", True)]


def test_a_sequence_of_a_packed_batch():
    model, optimizer, _ = training(model=nn.GRU(4, 4, bias=False))
    sequences = [torch.randn(length, 4) for length in (5, 4, 4, 3, 4, 3, 2, 2)]
    sequences[5].zero_()

    def loop():
        model(nn.utils.rnn.pack_sequence(sequences, False))[1][0].square().sum(1).sqrt().mean().backward()
        optimizer.step()

    assert failure(loop).rows == [5]


@pytest.mark.parametrize(
    "window", [lambda text, at: text[at], lambda text, at: torch.from_numpy(text.numpy()[at].copy())]
)
@pytest.mark.parametrize("bad", [99, math.nan])
def test_a_batch_that_the_loop_stacks_has_its_samples_as_rows(window, bad):
    model, optimizer, _ = training(model=nn.Embedding(9, 2) if bad == 99 else nn.Linear(8, 2))
    text = torch.ones(96, dtype=torch.tensor(bad).dtype)
    text[64 + 2 * 8 + 6] = bad

    def loop():
        for start in 0, 32, 64:
            x = torch.stack([window(text, slice(at, at + 8)) for at in range(start, start + 32, 8)])
            model(x).sum().backward()
            optimizer.step()

    finding = failure(loop, raises=IndexError if bad == 99 else sw.NonFiniteError)
    assert (finding.step, finding.samples) == (2, ("row 2 of 4",))


ASSEMBLIES = {
    "cat": lambda text: torch.cat([row[None] for row in text.split(8)]),
    "pad": lambda text: nn.utils.rnn.pad_sequence(text.split(8), batch_first=True),
    "view": lambda text: text.view(4, 8),
    "computed": lambda text: torch.stack([row * 1 for row in text.split(8)]),
    "copies": lambda text: torch.cat([torch.from_numpy(row[None].copy()) for row in text.numpy().reshape(4, 8)]),
    "filled": lambda text: filled(text.new_zeros(4, 8), text.split(8)),
    "then changed": lambda text: torch.stack(text.split(8)).flip(1) * 1,
}


def filled(batch, rows):
    for position, row in enumerate(rows):
        batch[position] = row
    return batch


@pytest.mark.parametrize("how", ASSEMBLIES)
@pytest.mark.parametrize("bad", [99, math.nan])
def test_a_batch_that_the_loop_puts_together_has_its_samples_as_rows(how, bad):
    model = nn.Embedding(9, 2) if bad == 99 else nn.Linear(8, 2)
    text = torch.ones(32, dtype=torch.tensor(bad).dtype)
    text[2 * 8 + 6] = bad
    raises = IndexError if bad == 99 else sw.NonFiniteError
    finding = failure(lambda: model(ASSEMBLIES[how](text)).sum().backward(), raises=raises, strict=True)
    assert finding.rows == [2] and (bad == 99 or how == "then changed" or finding.leaf == "input")


@pytest.mark.parametrize("length", [4, 8])
@pytest.mark.parametrize("has_module", [True, False])
@pytest.mark.parametrize("bad", ["x", "y", "log"])
def test_inputs_and_targets_that_are_stacked(bad, has_module, length):
    layer = nn.Linear(length, length)
    model = layer if has_module else lambda x: x @ layer.weight
    samples = [{"x": torch.ones(length), "y": torch.ones(length)} for _ in range(4)]
    samples[2]["y" if bad == "y" else "x"][1] = -1 if bad == "log" else math.nan

    def loop():
        x, y = (torch.stack([sample[key] for sample in samples]) for key in "xy")
        (model(x.log()) - y).square().view(-1).mean().backward()

    finding = failure(loop, strict=True)
    assert (finding.op if bad == "log" else finding.leaf, finding.samples) == (bad, ("row 2 of 4",))


@pytest.mark.parametrize("length", [4, 8])
def test_a_nan_that_is_born_in_a_piece_keeps_its_line_and_its_position_is_no_row(length):
    model, pieces = nn.Linear(length, 2), [torch.ones(length) for _ in range(4)]
    pieces[2][1] = -1
    finding = failure(lambda: model(torch.stack([piece.log() for piece in pieces])).sum().backward(), strict=True)
    assert (finding.op, finding.rows) == ("log", None)


def test_a_stacked_batch_that_was_fetched_before_the_last_update():
    model, optimizer, _ = training(model=nn.Linear(4, 1))
    table, targets = torch.ones(16, 4), torch.ones(16)
    targets[9] = math.nan

    def fetch(start):
        return [torch.stack([t[i] for i in range(start, start + 4)]).to(copy=True) for t in (table, targets)]

    def loop():
        x, y = fetch(0)
        for start in 4, 8, 12:
            loss = (model(x)[:, 0] - y).square().mean()
            x, y = fetch(start)
            loss.backward()
            optimizer.step()

    finding = failure(loop)
    assert (finding.step, finding.phase, finding.samples) == (2, "input", ("row 1 of 4",))


def test_the_pieces_of_a_target_are_not_called_rows():
    model = nn.Linear(4, 1)

    def loop():
        rewards = torch.cat([torch.tensor([math.nan if at == 5 else 1.0]) for at in range(8)])
        (model(torch.ones(8, 4))[:, 0] * rewards).sum().backward()

    finding = failure(loop, strict=True)
    assert (finding.op, finding.samples) == ("tensor", ())


def test_labels_that_are_refilled_between_two_uses_are_replayed_as_they_were():
    model, optimizer, _ = training(model=nn.Linear(4, 1))

    def loop():
        label = torch.full((3, 1), 1.0)
        (model(torch.ones(3, 4)) / label).sum().backward()
        label.fill_(0)
        (model(torch.ones(3, 4)) / label).mean().backward()
        optimizer.step()

    finding = failure(loop)
    assert finding.op == "div" and "mean" in line_of(finding)


def test_the_index_of_a_subset_is_its_own():
    model, subset = nn.Linear(4, 2), torch.utils.data.Subset(loops.pixels(True), range(32, 48))
    finding = failure(lambda: [model(x).sum().backward() for x, _ in DataLoader(subset, 8, shuffle=True)], strict=True)
    assert [subset.indices[index] for index in finding.indices] == [37]


@pytest.mark.parametrize("size", [8, 4])
def test_two_loaders_side_by_side(size):
    model, optimizer, _ = training(model=nn.Linear(4, 2))

    def loop():
        loaders = DataLoader(torch.ones(48, 4), size), DataLoader(loops.pixels(True), 8)
        for labelled, (other, _) in zip(*loaders, strict=False):
            (model(labelled).mean() + model(other).mean()).backward()
            optimizer.step()

    finding = failure(loop)
    assert (finding.leaf, finding.rows, finding.indices) == ("other", [5], None)
    assert finding.samples[0].endswith("index 37 for labelled, 37 for other" if size == 8 else "index 37 for other")


def test_a_batch_made_from_numpy():
    model, optimizer, _ = training(model=nn.Linear(4, 1))

    def loop():
        table = np.ones((5, 4), np.float32)
        table[3, 2] = np.nan
        model(torch.tensor(table)).sum().backward()
        optimizer.step()

    finding = failure(loop)
    assert (finding.phase, finding.leaf, finding.rows) == ("input", "table", [3])


def test_an_observation_that_a_distribution_refuses():
    model = nn.Linear(3, 2)

    def loop():
        state = torch.from_numpy(np.array([0, np.nan, 0], np.float32))
        torch.distributions.Categorical(model(state).softmax(-1), validate_args=True)

    finding = failure(loop, raises=ValueError)
    assert (finding.phase, finding.leaf) == ("input", "state")


def test_an_action_that_a_distribution_refuses():
    model = nn.Linear(3, 2)

    def loop():
        action = (torch.ones(4, 2) - 2 * torch.eye(4, 2)).sqrt()
        torch.distributions.Normal(model(torch.ones(4, 3)), 1.0, validate_args=True).log_prob(action)

    assert failure(loop, raises=ValueError).op == "sqrt"


@pytest.mark.parametrize("view", [lambda h: h, lambda h: h.T.T], ids=["of a result", "of a view"])
def test_a_result_that_is_cast_to_a_subclass(view):
    class Scores(torch.Tensor):
        pass

    model, optimizer, _ = training(model=nn.Linear(4, 4, bias=False))

    def loop():
        scores = view(model(batch(3)["x"])).as_subclass(torch.Tensor).as_subclass(Scores)
        scores.square().sum(1).sqrt().mean().backward()
        optimizer.step()

    finding = failure(loop)
    assert (finding.phase, finding.op, finding.rows) == ("backward", "sqrt", [3])


def test_a_batch_of_graphs_that_keeps_its_tensors_in_a_store():
    class Graphs:
        def __init__(self, **tensors):
            self._store = types.SimpleNamespace(**tensors)

        def __getattr__(self, name):
            return getattr(vars(self)["_store"], name)

        def __call__(self):
            return vars(self._store).items()

    class Network(nn.Linear):
        def forward(self, graphs):
            return super().forward(graphs.x).sum()

    model, optimizer, _ = training(model=Network(2, 1))

    def loop():
        model(Graphs(x=torch.from_numpy(np.array([[1, 2], [np.nan, 3]], np.float32)))).backward()
        optimizer.step()

    finding = failure(loop)
    assert (finding.phase, finding.leaf, finding.because) == ("input", "graphs.x", "it held NaN at [1, 0]")


def test_a_part_of_a_lone_pair_has_the_name_of_the_pair():
    model, optimizer, _ = training(model=nn.Linear(2, 1))

    def loop():
        pair = torch.from_numpy(np.array([[1, 2], [np.nan, 3]], np.float32)), torch.from_numpy(np.ones((2, 1), "f"))
        (model(pair[0]) - pair[1]).sum().backward()
        optimizer.step()

    assert failure(loop).origin == "the input pair.0"


def test_a_batch_from_a_replay_buffer_has_the_name_that_the_loop_gives_it():
    model, optimizer, _ = training(model=nn.Linear(4, 1))
    stored = {"states": np.ones((9, 4), np.float32), "rewards": np.ones((9, 1), np.float32)}
    stored["rewards"][7] = np.nan

    def loop():
        data = {name: torch.tensor(values[[2, 7, 5]]) for name, values in stored.items()}
        (model(data["states"]) - data["rewards"]).square().mean().backward()
        optimizer.step()

    finding = failure(loop)
    assert (finding.phase, finding.leaf, finding.rows) == ("input", "rewards", [1])


def test_a_recurrent_state_is_an_input_and_not_made_again():
    core = sw.Core.load(failure(loops.recurrent, True).core_path)
    assert sorted(core.kwargs) == ["hx", "input", "x"] and core.kwargs["hx"].shape == (1, 6, 4)


def test_a_micro_batch_from_a_loader():
    model, optimizer, _ = training()
    samples = [{"x": torch.randn(4) * (index != 13), "name": f"s{index}"} for index in range(32)]

    def loop():
        for index, values in enumerate(DataLoader(samples, 4)):
            model(values).backward()
            if index % 4 == 3:
                optimizer.step()

    finding = failure(loop)
    assert origin(finding) == ORIGIN and finding.indices == [13] and "name='s13'" in str(finding)


def test_a_micro_batch_that_was_made_by_hand():
    model, optimizer, _ = training()

    def loop():
        for bad in (), (), (5,):
            model({"x": batch(*bad)["x"]}).backward()
        optimizer.step()

    finding = failure(loop)
    assert origin(finding) == ORIGIN and finding.rows == [5] and "micro-batch 2" in str(finding)
    assert not sw.Core.load(finding.core_path).kwargs["batches"][2]["x"][5].any()


def test_a_nan_that_no_scale_cures():
    model, optimizer, _ = training()
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    with sw.watch(on_fault="skip") as guard:
        for bad in (), (3,), ():
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(batch(*bad)).float()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert [origin(finding) for finding in guard.findings] == [ORIGIN] and scaler.get_scale() == 64


@pytest.mark.parametrize("on_fault", ["skip", "drop"])
def test_a_skip_is_as_if_the_batch_had_not_been(on_fault):
    def run(batches):
        model, optimizer, step = training()
        model.dropout.p = 0
        with sw.watch(on_fault=on_fault) as guard:
            losses = [step(values).item() for values in batches]
        return len(guard.findings), len(losses), state_of(model, optimizer)

    *counts, state = run([batch(), batch(3), batch(rows=9)])
    assert counts == [1, 3]
    assert_same(state, run([batch(), batch(rows=9)])[2])


def test_the_loop_may_catch_the_fault_and_go_on():
    _, _, step = training()
    with sw.watch() as guard:
        for bad in (1,), (), (2,):
            try:
                step(batch(*bad))
            except sw.NonFiniteError:
                continue
    assert [(origin(finding), finding.rows) for finding in guard.findings] == [(ORIGIN, [1]), (ORIGIN, [2])]


def exits(loss):
    value = loss.item()
    if not math.isfinite(value):
        print("the loss is", value)
        sys.exit(1)


def asserts(loss):
    if torch.isnan(loss):
        raise ValueError("bad loss")


def solves(loss):
    cost = loss.detach().numpy()
    np.asarray_chkfinite(cost)


@pytest.mark.parametrize(("check", "error"), [(exits, SystemExit), (asserts, ValueError), (solves, ValueError)])
def test_the_loops_own_check(check, error):
    model = nn.Linear(4, 4, bias=False)

    def loop():
        x = torch.ones(3, 4).index_fill(0, torch.tensor(1), 0)
        check((model(x) / x).mean())

    finding = failure(loop, raises=error)
    assert (finding.op, finding.error) == ("div", error.__name__)


@pytest.mark.parametrize("error", [KeyError("label"), ValueError("no such split"), SystemExit(0), KeyboardInterrupt()])
def test_an_exception_beside_a_harmless_nan_passes_untouched(error):
    _, _, step = training()
    with pytest.raises(type(error)) as caught, sw.watch() as guard:
        step(batch())
        metric = torch.zeros(()) / 0
        print(metric.item(), bool(metric.isnan()))
        raise error
    assert caught.value is error and not hasattr(error, "__notes__") and not guard.findings


def test_an_exception_that_the_loop_has_caught_is_not_replayed():
    def loop():
        _, _, step = training()
        with pytest.raises(IndexError):
            torch.ones(3)[torch.tensor([7])]
        step(batch(3))

    assert origin(failure(loop)) == ORIGIN


def test_every_op():
    assert origin(failure(lambda: training()[2](batch(3)), every_op=True)) == ORIGIN


def test_the_commands_read_its_core_and_it_replays_on_a_step(capsys):
    model, optimizer, step = training()
    path = str(failure(lambda: [step(batch()), step(batch(3))]).core_path)
    assert [main(words) for words in (["show", path], ["replay", path], ["draw", path, "-o", "page.html"])] == [0] * 3
    assert "Reproduced: it made Inf again" in capsys.readouterr().out
    assert origin(sw.Guard(model, optimizer).replay(path, step)) == ORIGIN


def test_a_guard_of_the_scripts_own_is_left_to_do_its_work():
    model, optimizer, step = training()
    with sw.watch(on_fault="skip") as outer:
        own = sw.Guard(model, optimizer, on_fault="skip")
        assert [own(step)(batch(*bad)) is None for bad in ((), (3,))] == [False, True]
        with sw.watch(on_fault="skip") as inner:
            step(batch(2))
        step(batch(1))
    assert [[finding.rows for finding in guard.findings] for guard in (own, inner, outer)] == [[[3]], [[2]], [[1]]]
