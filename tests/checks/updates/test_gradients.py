import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.checks.programs import (
    C,
    D,
    H,
    N,
    Net,
    bug,
    healthy,
    mlp,
    train,
)


def two_parts(function):
    return train(Net(function, body=mlp(H), head=nn.Linear(H, C)))


@bug("no-gradient", "body.0.weight", "detach cuts")
def test_a_detach(bug):
    def forward(m, x):
        x = m.body(x)
        x = x.detach() if bug else x  # <- here
        return m.head(x.view(N, -1).relu())

    return two_parts(forward)


@bug("no-gradient", "body.0.weight")
def test_dot_data(bug):
    def forward(m, x):
        x = m.body(x)
        x = x.data if bug else x  # <- here
        return m.head(x)

    return two_parts(forward)


@bug("no-gradient", "body.0.weight")
def test_a_trip_through_numpy(bug):
    def forward(m, x):
        x = m.body(x)
        x = torch.from_numpy(np.tanh(x.detach().numpy())) if bug else x.tanh()  # <- here
        return m.head(x)

    return two_parts(forward)


@bug("no-gradient", "0.weight")
def test_a_loss_made_anew(bug):
    def loss(x, y):
        value = F.cross_entropy(model(x), y)
        return torch.tensor(value.item(), requires_grad=True) if bug else value  # <- here

    return train(model := mlp(), loss)


@bug("no-gradient", "t", "conversion to a Python value")
def test_a_temperature_that_goes_through_pythons_arithmetic(bug):
    def forward(m, x):
        return m.body(x) * (math.exp(m.t.item()) if bug else m.t.exp())  # <- here

    return train(Net(forward, body=mlp(), t=nn.Parameter(torch.zeros(()))))


@bug("no-gradient", "t", "conversion to a Python value")
def test_a_number_that_comes_back_from_its_variable(bug):
    def forward(m, x):
        scale = 1 + math.exp(m.t.item()) if bug else 1 + m.t.exp()  # <- here
        x = m.body(x)
        return x / scale

    return train(Net(forward, body=mlp(), t=nn.Parameter(torch.tensor(0.3))))


@healthy
def test_an_unused_parameter_that_is_only_logged():
    def forward(m, x):
        shown = math.exp(m.t.item())
        m.log.append(shown)
        return m.body(x) * 0.7

    return train(Net(forward, body=mlp(), t=nn.Parameter(torch.tensor(0.3)), log=[]))


@bug("no-gradient", "b.0.weight")
def test_a_tensor_made_from_a_list_of_losses(bug):
    def loss(x, y):
        main, other = model(x)
        parts = [F.cross_entropy(row, label) for row, label in zip(other, y, strict=True)]
        parts = torch.tensor(parts) if bug else torch.stack(parts)  # <- here
        return F.cross_entropy(main, y) + parts.mean()

    return train(model := Net(lambda m, x: (m.a(x), m.b(x)), a=mlp(), b=mlp()), loss)


@bug("no-gradient", "body.0.weight", "argmax")
def test_an_argmax(bug):
    def forward(m, x):
        scores = m.body(x)
        choice = F.one_hot(scores.argmax(1), H).float() if bug else scores.softmax(1)  # <- here
        return m.head(choice)

    return two_parts(forward)


@bug("no-gradient", "body.0.weight", "exactly zero")
def test_rounding(bug):
    def forward(m, x):
        x = 4 * m.body(x)
        rounded = x.round()  # <- here
        return m.head(rounded if bug else x + (rounded - x).detach())

    return two_parts(forward)


@bug("no-gradient", "0.weight", "relu")
def test_a_layer_of_dead_relus(bug):
    model = nn.Sequential(nn.Linear(D, H), nn.ReLU(), nn.Linear(H, C))
    nn.init.constant_(model[0].bias, -50 * bug)
    return train(model)


@bug("no-gradient", "0.weight", "all zero")
def test_all_weights_start_at_zero(bug):
    model = mlp()
    for parameter in (model if bug else model[2]).parameters():
        nn.init.zeros_(parameter)
    return train(model)


@bug("no-gradient", "body.0.weight", "use_reentrant=False")
def test_a_reentrant_checkpoint_on_the_input(bug):
    def forward(m, x):
        x = checkpoint(m.body, x, use_reentrant=bug)  # <- here
        return m.head(x)

    return two_parts(forward)


@healthy
def test_a_reentrant_checkpoint_in_the_middle():
    return train(Net(lambda m, x: checkpoint(m.body, m.stem(x), use_reentrant=True), stem=mlp(D), body=mlp()))


@healthy
def test_a_backbone_under_no_grad_that_the_optimizer_holds():
    return two_parts(lambda m, x: m.head(torch.no_grad()(m.body)(x)))


@healthy
def test_heads_that_are_unused_or_switched_off():
    model = Net(lambda m, x: (m.a(x), m.b(x), m.c(x)), a=mlp(), b=mlp(), c=mlp(), never=mlp())
    nn.init.zeros_(model.b[2].weight)

    def loss(x, y):
        a, b, c = model(x)
        c.mean().item()
        return F.cross_entropy(a, y) + 0.0 * F.cross_entropy(b.relu(), y)

    return train(model, loss)


@healthy
def test_an_expert_that_gets_no_tokens():
    def forward(m, x):
        return m.a(x).index_add(0, torch.arange(0), m.b(x[:0])) + torch.zeros(N, 1) * m.c(x)

    return train(Net(forward, a=mlp(), b=mlp(C, D, nn.ReLU()), c=mlp(C, D, nn.ReLU())))


@healthy
def test_a_chain_of_layers_that_start_at_zero():
    model = Net(
        lambda m, x: m.head(x + m.gate * m.body(x)),
        head=nn.Linear(D, C),
        body=mlp(D),
        gate=nn.Parameter(torch.zeros(D)),
    )
    nn.init.zeros_(model.head.weight)
    return train(model)


@healthy
def test_a_teacher_that_is_an_average():
    model = Net(lambda m, x: (m.student(x), m.teacher(x).detach()), student=mlp(), teacher=mlp())

    def average():
        for slow, fast in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            slow.data = 0.9 * slow.data + 0.1 * fast.data

    return train(model, lambda x, _: F.mse_loss(*model(x)), after=average)


@healthy
def test_a_random_network_that_is_a_target():
    model = Net(lambda m, x: (m.learner(x), m.target(x).detach()), learner=mlp(), target=mlp(C, D, nn.Linear(H, H)))
    return train(model, lambda x, _: F.mse_loss(*model(x)))


@healthy
def test_a_penalty_that_is_met():
    model = Net(lambda m, x: (m.a(x), m.b(x)), a=mlp(), b=mlp())
    return train(model, lambda x, y: F.cross_entropy(model(x)[0], y) + (model(x)[1] - 50).relu().mean())


@bug("no-gradient", "adapter.weight", "no_grad")
def test_an_adapter_in_a_backbone_that_runs_under_no_grad(bug):
    def forward(m, x):
        with torch.set_grad_enabled(not bug):
            x = m.body(x) + m.adapter(x)  # <- here
        return m.head(x)

    model = Net(forward, body=mlp(H).requires_grad_(False), adapter=nn.Linear(D, H, bias=False), head=nn.Linear(H, C))
    return train(model, optimizer=torch.optim.Adam([p for p in model.parameters() if p.requires_grad]))


@healthy
def test_a_head_whose_result_the_model_drops():
    return train(
        Net(lambda m, x: (m.extra(h := m.body(x)), m.head(h))[1], body=mlp(H), extra=mlp(2, H), head=mlp(C, H))
    )


@healthy
def test_a_backbone_in_eval_mode_that_is_detached():
    model = Net(lambda m, x: m.head(m.body(x).detach()), body=mlp(H), head=nn.Linear(H, C))
    model.body.eval()
    return train(model)


@healthy
def test_a_teacher_that_is_built_like_its_student():
    model = Net(lambda m, x: (m.student(x) - m.teacher(x).detach()).square(), student=mlp(), teacher=mlp())
    return train(model, lambda x, _: model(x).mean())


@healthy
def test_a_function_that_gives_one_input_no_gradient():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            return x * scale

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None

    return train(Net(lambda m, x: Scaled.apply(m.body(x), m.t.exp()), body=mlp(), t=nn.Parameter(torch.zeros(C))))


@healthy
def test_a_codebook_that_is_averaged_by_hand():
    def forward(m, x):
        hidden = m.body(x)
        if m.training:
            m.codes.data.lerp_(hidden.detach().mean(0), 0.1)
        return hidden + m.codes.detach()

    return train(Net(forward, body=mlp(), codes=nn.Parameter(torch.ones(C))))


@healthy
def test_a_frozen_part_inside_a_reentrant_checkpoint():
    def forward(m, x):
        return checkpoint(lambda x: m.head(x + torch.no_grad()(m.body)(x)), m.stem(x), use_reentrant=True)

    return train(Net(forward, stem=mlp(D), body=mlp(D, D, nn.Linear(H, H)), head=mlp()))
