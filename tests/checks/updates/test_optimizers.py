import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.programs import (
    STEPS,
    C,
    D,
    H,
    N,
    Net,
    batches,
    bug,
    healthy,
    mlp,
    train,
)


@bug("optimizer-params", "2.weight", "2.bias")
def test_a_head_that_was_replaced_after_the_optimizer_was_made(bug):
    model = mlp()
    early = torch.optim.SGD(model.parameters(), 0.1)
    model[2] = nn.Linear(H, C)
    return train(model, optimizer=early if bug else None)


@bug("optimizer-params", "0.weight", "None of the optimizer's")
def test_an_optimizer_of_another_copy(bug):
    model = mlp()
    return train(model, optimizer=torch.optim.SGD((copy.deepcopy(model) if bug else model).parameters(), 0.1))


@bug("optimizer-params", "Linear.weight", "ModuleList")
def test_layers_in_a_list(bug):
    layers = [nn.Linear(D, D)]
    return train(Net(lambda m, x: m.head(m.layers[0](x)), head=mlp(), layers=layers if bug else nn.ModuleList(layers)))


@bug("optimizer-params", says="__init__")
def test_a_layer_made_in_forward(bug):
    return train(Net(lambda m, x: (nn.Linear(H, C) if bug else m.head)(m.body(x)), body=mlp(H), head=nn.Linear(H, C)))


@bug("optimizer-params", says="shape []")
def test_a_loose_temperature(bug):
    model, scale = mlp(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters()] + [scale] * (not bug), 0.1)
    return train(model, lambda x, y: F.cross_entropy(model(x) * scale, y), optimizer=optimizer)


@bug("optimizer-params", "0.weight", "twice")
def test_a_layer_in_two_optimizers(bug):
    model = mlp()
    second = torch.optim.SGD(model[0].parameters(), 0.1)
    return train(
        model,
        optimizer=torch.optim.SGD((model if bug else model[2]).parameters(), 0.1),
        after=lambda: (second.step(), second.zero_grad()),
    )


@bug("optimizer-params", "0.weight", "twice")
def test_a_layer_listed_twice(bug):
    model = mlp()
    return train(model, optimizer=torch.optim.SGD([*model.parameters()] + [model[0].weight] * bug, 0.1))


@healthy
def test_a_perceptual_loss_in_eval_mode():
    model, judge = mlp(D), mlp(5).eval()
    return train(model, lambda x, _: F.mse_loss(judge(model(x)), judge(x)))


@healthy
def test_a_target_network_that_is_not_detached():
    model = mlp()
    target = copy.deepcopy(model)
    return train(model, lambda x, _: F.mse_loss(model(x), 1 + 0.9 * target(x + 1)))


@healthy
def test_an_optimizer_that_has_not_begun():
    model, critic = mlp(D), mlp(1)
    later = torch.optim.SGD(critic.parameters(), 0.1)
    return train(model, lambda x, _: critic(model(x)).mean(), after=later.zero_grad)


@healthy
def test_master_weights():
    model = mlp(C, D, nn.LayerNorm(H)).bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.Adam(masters, 1e-5)
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()), y).backward()
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad = p.grad.float()
        optimizer.step()
        for master, p in zip(masters, model.parameters(), strict=True):
            p.data.copy_(master)
    return model


@healthy
def test_an_optimizer_that_wraps_another():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    model = mlp()
    return train(model, optimizer=Lookahead(torch.optim.Adam(model.parameters())))


@healthy
def test_the_input_is_what_is_optimized():
    model, image = mlp(), torch.randn(N, D, requires_grad=True)
    return train(model, lambda *_: model(image).square().mean(), optimizer=torch.optim.Adam([image], 0.1))


def scheduled(make, steps=STEPS):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return train(model, data=batches(steps=steps), optimizer=optimizer, after=make(optimizer).step)


@bug("lr-zero", says="fell from 0.1")
def test_an_epoch_schedule_stepped_for_each_batch(bug):
    return scheduled(lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1 if bug else 100, 0.1))


@bug("lr-zero", says="0 in all 8 updates")
def test_a_warm_up_in_whole_numbers(bug):
    return scheduled(lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda at: at // 100 if bug else at / 100))


@healthy
def test_a_schedule_that_ends_at_zero():
    return scheduled(lambda optimizer: torch.optim.lr_scheduler.PolynomialLR(optimizer, 18, 2), steps=20)


@healthy
def test_a_part_that_is_held_at_a_rate_of_zero():
    model = mlp()
    held = torch.optim.SGD(model[0].parameters(), 0.0)
    return train(
        model, optimizer=torch.optim.SGD(model[2].parameters(), 0.1), after=lambda: (held.step(), held.zero_grad())
    )


@bug("optimizer-params", "gate", "the result of .to()")
def test_a_parameter_that_was_moved(bug):
    gate = nn.Parameter(torch.ones(C, dtype=torch.float64)).to(torch.float32) if bug else nn.Parameter(torch.ones(C))
    return train(Net(lambda m, x: m.body(x) * m.gate, body=mlp(), gate=gate))


def with_two_groups(first_rule):
    model = mlp()
    optimizer = torch.optim.SGD([{"params": model[0].parameters()}, {"params": model[2].parameters()}], 0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [first_rule, lambda _: 1])
    return train(model, optimizer=optimizer, after=schedule.step)


@bug("lr-zero", "0.weight", "group 0")
def test_a_rate_that_collapses_in_one_group(bug):
    return with_two_groups(lambda at: (0.05 if bug else 0.9) ** at)


@healthy
def test_a_group_that_is_frozen_later():
    return with_two_groups(lambda at: float(at < 3))


@healthy
def test_a_layer_that_is_updated_by_hand_beside_an_optimizer():
    model = mlp()

    def by_hand():
        for parameter in model[0].parameters():
            parameter.data = parameter.data - 0.1 * parameter.grad
            parameter.grad = None

    return train(model, optimizer=torch.optim.SGD(model[2].parameters(), 0.1), after=by_hand)


@healthy
def test_points_that_a_model_keeps_to_take_derivatives_at():
    def loss(*_):
        (slopes,) = torch.autograd.grad(model().sum(), model.points, create_graph=True)
        return slopes.square().mean()

    return train(model := Net(lambda m: m.body(m.points), body=mlp(), points=torch.randn(N, D).requires_grad_()), loss)


@healthy
def test_an_update_by_hand_that_is_still_too_small_to_show():
    model = mlp()

    def by_hand():
        for parameter in model[0].parameters():
            parameter.data.add_(parameter.grad, alpha=-1e-20)
            parameter.grad = None

    return train(model, optimizer=torch.optim.SGD(model[2].parameters(), 0.1), after=by_hand)


@healthy
def test_a_warm_up_that_begins_again():
    return scheduled(lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda at: 1 if at < 3 else at * 1e-6))
