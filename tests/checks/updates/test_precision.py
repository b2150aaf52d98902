import copy

import pytest
import torch
from torch import nn

from tests.checks.programs import (
    C,
    D,
    H,
    N,
    Net,
    batches,
    bug,
    checked,
    healthy,
    mlp,
    train,
)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_norm_that_stays_at_one(options):
    def program(dtype):
        model = nn.Sequential(nn.LayerNorm(D), nn.Linear(D, C)).to(dtype)
        nn.init.normal_(model[1].weight, std=0.02)
        data = [(x.to(dtype), y) for x, y in batches()]
        return train(model, data=data, optimizer=torch.optim.AdamW(model.parameters(), 5e-4, **options))

    (problem,) = checked(program, torch.bfloat16).problems
    assert (problem.kind, problem.name) == ("update-rounded", "0.weight") and "7 of 7" in problem.message
    assert checked(program, torch.float32).problems == []


@bug("update-rounded", says="bfloat16")
def test_an_average_in_bfloat16(bug):
    model = mlp()
    average = copy.deepcopy(model).to(torch.bfloat16 if bug else torch.float32).requires_grad_(False)

    def follow():
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast.detach().to(slow.dtype), 1e-3)  # <- here

    return train(model, after=follow)


@pytest.mark.parametrize(("by_hand", "stuck", "found"), [(True, 14, 0), (True, 16, 1), (False, 16, 0), (False, 19, 1)])
def test_how_many_of_twenty_elements_must_stay_put(by_hand, stuck, found):
    def program():
        start = torch.where(torch.arange(20) < stuck, 1.0, 1e-4).bfloat16()
        model = Net(lambda m, x: m.scale * x, scale=nn.Parameter(start))
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        for x, _ in batches(20):
            model.zero_grad()
            model(x).sum().backward()
            model.scale.data.sub_(model.scale.grad, alpha=1e-4) if by_hand else optimizer.step()
        return model

    assert [problem.kind for problem in checked(program).problems] == ["update-rounded"] * found


def in_bfloat16(make, schedule=lambda at: 1):
    model = mlp(C, D, nn.LayerNorm(H)).bfloat16()
    optimizer = make(model.parameters())
    after = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule).step
    return train(model, data=[(x.bfloat16(), y) for x, y in batches()], optimizer=optimizer, after=after)


@healthy
def test_a_rate_that_is_large_enough():
    return in_bfloat16(lambda parameters: torch.optim.AdamW(parameters, 2e-2))


@healthy
def test_a_warm_up():
    return in_bfloat16(lambda parameters: torch.optim.AdamW(parameters, 2e-2), lambda at: at / 1000)


@healthy
def test_kahan_summation():
    class Kahan(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                rest = self.state[p].setdefault("rest", torch.zeros_like(p)).add_(p.grad, alpha=-1e-4)
                before = p.clone()
                rest.add_(before.sub_(p.add_(rest)))

    return in_bfloat16(Kahan)


def timed(code):
    def forward(m, x):
        return m.head(x + code().float().flatten()[-N:, None])

    return train(Net(forward, head=mlp()))


@bug("positions-rounded", says="distinct whole numbers")
def test_positions_made_in_bfloat16(bug):
    return timed(lambda: torch.arange(600, dtype=torch.bfloat16 if bug else None).sin())  # <- here


@bug("positions-rounded")
def test_positions_under_autocast(bug):
    def code():
        with torch.autocast("cpu", torch.bfloat16, enabled=bug):
            return (torch.ones(2, 1) @ torch.arange(600.0)[None]).cos()  # <- here

    return timed(code)


@bug("positions-rounded", says="became")
def test_timesteps_that_go_into_a_sine(bug):
    def code():
        steps = torch.tensor([999, 701, 3, 555, 871, 333])
        steps = steps.bfloat16() if bug else steps.float()  # <- here
        return (steps[:, None] * torch.tensor([1.0, 0.1])).sin()

    return timed(code)


@healthy
def test_whole_numbers_that_are_no_positions():
    def code():
        pixels, lengths = torch.randint(256, (N, 40)).bfloat16(), (torch.rand(N, 999) < 0.9).sum(1).bfloat16()
        audio, mask = torch.randint(-30000, 30000, (N, 50)).half(), torch.full((9, 9), -1e4).triu().bfloat16()
        return pixels.mean(1) / lengths + audio[:, 0] / 3e4 + mask[1, 0] + torch.arange(600).sin().bfloat16()[-N:]

    return timed(code)


@healthy
def test_a_mean_over_lengths_in_bfloat16():
    model = Net(lambda m, x, lengths: m.head(x / lengths.bfloat16()[:, None]), head=mlp())
    return train(model, lambda x, y: torch.nn.functional.cross_entropy(model(x, torch.randint(300, 999, (N,))), y))


@healthy
def test_a_bias_that_stays_put():
    model = nn.Linear(D, C).bfloat16()
    nn.init.constant_(model.bias, 8)
    return train(model, data=[(x.bfloat16(), y) for x, y in batches()])
