import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.checks.programs import C, D, H, N, Net, T, batches, bug, healthy, mlp, train


@bug("train-mode-in-eval", says="Dropout was active")
def test_attention_dropout_in_a_run_that_has_not_evaluated_yet(bug):
    def forward(m, x):
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.1 if bug or m.training else 0)  # <- here
        return m.head(x.mean(1))

    return train(Net(forward, head=mlp()), data=batches(T, D))


@bug("train-mode-in-eval")
def test_a_dropout_layer_made_in_forward(bug):
    return train(Net(lambda m, x: m.head((nn.Dropout() if bug else m.drop)(x)), head=mlp(), drop=nn.Dropout()))


def validated(layer, bug, score):
    model, (x, y) = mlp(C, D, layer), batches()[0]

    def validate():
        model.train(bug)
        with torch.no_grad():
            score(model(x), y).item()
        model.train()

    return train(model, after=validate)


@bug("train-mode-in-eval", says="Call eval()")
def test_a_validation_loss_in_train_mode(bug):
    return validated(nn.Dropout(), bug, F.cross_entropy)


@bug("train-mode-in-eval", "2", "BatchNorm")
def test_an_accuracy_in_train_mode(bug):
    return validated(nn.BatchNorm1d(H), bug, lambda out, y: (out.argmax(1) == y).sum())


@healthy
def test_dropout_that_is_asked_for():
    def forward(m, x):
        x = F.dropout(x, 0.5, training=True)
        x = F.dropout(x, 0.5, True)
        x = torch.dropout(x, 0.5, True)
        return m.head(x * torch.empty_like(x).bernoulli_(0.5))

    return train(Net(forward, head=mlp()))


@bug("train-mode-in-eval", says="Dropout was active")
def test_dropout_that_is_not_told_the_mode(bug):
    def forward(m, x):
        return m.head(F.dropout(x, 0.5) if bug else F.dropout(x, 0.5, m.training))  # <- here

    return train(Net(forward, head=mlp()))


@healthy
def test_monte_carlo_dropout():
    model, (x, y) = mlp(C, D, nn.Dropout()), batches()[0]

    @torch.no_grad()
    def validate():
        F.cross_entropy(torch.stack([model(x) for _ in range(3)]).mean(0), y).item()
        F.cross_entropy(sum(model(x) for _ in range(3)) / 3, y).item()
        model.eval()[2].train()
        F.cross_entropy(model(x), y).item()
        model.train()

    return train(model, after=validate)


@healthy
def test_pseudo_labels_and_samples_in_train_mode():
    model = mlp(C, D, nn.Dropout(), nn.BatchNorm1d(H))

    def loss(x, y):
        with torch.no_grad():
            guessed = model(x).argmax(1)
            (guessed == y).sum().item()
            model(torch.randn(N, D)).numpy()
        return F.cross_entropy(model(x + 0.1), guessed)

    return train(model, loss)


@bug("train-mode-in-eval", says="Call eval()")
def test_a_validation_whose_batches_are_stacked(bug):
    model, held_out = mlp(C, D, nn.Dropout()), batches(steps=3)

    def validate():
        model.train(bug)
        with torch.no_grad():
            scores = torch.stack([model(x) for x, _ in held_out]).flatten(0, 1)
            F.cross_entropy(scores, torch.cat([y for _, y in held_out])).item()
        model.train()

    return train(model, after=validate)


@healthy
def test_flops_that_are_counted_in_eval_mode():
    model = mlp(C, D, nn.BatchNorm1d(H)).eval()
    with torch.no_grad(), FlopCounterMode(display=False):
        model(torch.randn(N, D))
    return train(model.train())


def scored_in_train_mode(use):
    model = mlp(C, D, nn.Dropout())

    def loss(x, y):
        with torch.no_grad():
            guessed = model(x).argmax(1)
            (guessed == y).sum().item()
        return use(model, x, y, guessed)

    return train(model, loss)


@healthy
def test_an_accuracy_on_the_training_batch():
    return scored_in_train_mode(lambda model, x, y, guessed: F.cross_entropy(model(x), y))
