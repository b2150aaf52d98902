import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_

from tests.checks.programs import C, D, N, V, batches, bug, healthy, mlp, texts, train


def setting():
    model = mlp()
    return model, torch.optim.SGD(model.parameters(), 0.1), lambda x, y: F.cross_entropy(model(x), y)


@bug("zero-grad", "0.weight", "7 of 8 updates")
def test_never_cleared(bug):
    model, optimizer, loss = setting()
    for x, y in batches():
        bug or optimizer.zero_grad()
        loss(x, y).backward()
        optimizer.step()  # <- here
    return model


@bug("zero-grad", "0.weight")
def test_one_part_is_never_cleared(bug):
    model, optimizer, loss = setting()
    for x, y in batches():
        (model[2] if bug else model).zero_grad(set_to_none=False)
        loss(x, y).backward()
        optimizer.step()
    return model


@bug("zero-grad", "0.weight")
def test_never_cleared_in_an_update_by_hand(bug):
    model, _, loss = setting()
    for x, y in batches():
        loss(x, y).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
            bug or parameter.grad.data.zero_()
    return model


@bug("zero-grad", says="8 of the 8")
def test_zeroed_between_logging_and_the_update(bug):
    model, optimizer, loss = setting()
    for x, y in batches():
        optimizer.zero_grad(set_to_none=False)
        loss(x, y).backward()
        model[0].weight.grad.norm().item()
        bug and optimizer.zero_grad(set_to_none=False)  # <- here
        optimizer.step()
    return model


@bug("zero-grad", says="6 of the 12")
def test_cleared_for_each_micro_batch(bug):
    model, optimizer, loss = setting()
    for index, (x, y) in enumerate(batches(steps=12)):
        if bug or index % 2 == 0:
            optimizer.zero_grad()  # <- here
        loss(x, y).backward()
        if index % 2:
            optimizer.step()
    return model


@bug("zero-grad")
def test_a_discriminator_that_keeps_the_generators_gradients(bug):
    make, judge = models = nn.ModuleList([mlp(D), mlp(1)])
    for_make, for_judge = (torch.optim.Adam(part.parameters()) for part in models)
    for x, _ in batches():
        fake = make(torch.randn(N, D))
        bug or for_judge.zero_grad()
        F.softplus(-judge(x)).mean().backward()
        F.softplus(judge(fake.detach())).mean().backward()
        for_judge.step()
        for_make.zero_grad()
        F.softplus(-judge(fake)).mean().backward()
        for_make.step()
    return models


@healthy
def test_adversarial_examples():
    model, optimizer, loss = setting()
    for x, y in batches():
        loss(x.requires_grad_(), y).backward()
        optimizer.zero_grad()
        loss(x.detach() + 0.1 * x.grad.sign(), y).backward()
        optimizer.step()
    return model


@healthy
def test_sharpness_aware_steps():
    model, optimizer, loss = setting()
    for x, y in batches():
        loss(x, y).backward()
        clip_grad_norm_(model.parameters(), 0.01)
        moves = [(p, 0.05 * p.grad) for p in model.parameters()]
        for p, move in moves:
            p.data.add_(move)
        optimizer.zero_grad()
        loss(x, y).backward()
        for p, move in moves:
            p.data.sub_(move)
        optimizer.step()
        optimizer.zero_grad()
    return model


@healthy
def test_gradients_that_are_taken_away_and_combined():
    model, optimizer, loss = setting()
    for x, y in batches():
        kept = []
        for half in (slice(3), slice(3, None)):
            optimizer.zero_grad()
            loss(x[half], y[half]).backward()
            kept.append([p.grad for p in model.parameters()])
        optimizer.zero_grad()
        for p, a, b in zip(model.parameters(), *kept, strict=True):
            p.grad = a + b
        optimizer.step()
    return model


@healthy
def test_a_closure():
    model, _, loss = setting()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)
    x, y = batches()[0]

    def closure():
        optimizer.zero_grad()
        (value := loss(x, y)).backward()
        return value

    for _ in range(6):
        optimizer.step(closure)
    return model


@healthy
def test_a_scaler_that_skips_steps():
    model, optimizer, loss = setting()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    for x, y in batches(steps=14):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            value = loss(x, y)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


@healthy
def test_sparse_gradients():
    model = nn.EmbeddingBag(V, C, sparse=True)
    return train(model, lambda x, _: model(x).square().mean(), texts(), torch.optim.SparseAdam(model.parameters()))


@healthy
def test_an_optimizer_for_each_parameter_inside_backward():
    model = mlp()
    optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda p: [optimizers[p].step(), optimizers[p].zero_grad()][1])
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
    return model
