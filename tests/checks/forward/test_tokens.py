import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.programs import STEPS, H, N, Net, T, V, bug, healthy, texts, train


def language_model(mix=lambda x: x + x.cumsum(1).tanh()):
    def forward(m, ids, mask=None):
        return m.head(mix(m.embed(ids)))

    return Net(forward, embed=nn.Embedding(V, H), head=nn.Linear(H, V))


def score(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def with_loss(loss, model=None, data=None):
    model = model or language_model()
    return train(model, lambda ids, _: loss(model, ids), data or texts())


@bug("label-shift", says="two positions")
def test_labels_that_are_shifted_twice(bug):
    def loss(model, ids):
        labels = ids[:, 1:] if bug else ids[:, :-1]
        return score(model(ids[:, :-1])[:, :-1], labels[:, 1:])

    return with_loss(loss)


@bug("label-shift", says="learns to copy")
def test_labels_that_are_not_shifted(bug):
    return with_loss(lambda model, ids: F.cross_entropy(model(ids[:, :-1]).mT, ids[:, :-1] if bug else ids[:, 1:]))


@healthy
def test_a_second_head():
    return with_loss(lambda model, ids: score((out := model(ids))[:, :-2], ids[:, 2:]) + score(out[:, :-1], ids[:, 1:]))


@healthy
def test_a_loss_that_skips_the_first_position():
    return with_loss(lambda model, ids: score(model(ids)[:, 1:-1], ids[:, 2:]))


@healthy
def test_a_model_that_shifts_its_input():
    model = language_model(lambda x: F.pad(x, (0, 0, 1, -1)).cumsum(1))
    return with_loss(lambda model, ids: score(model(ids), ids), model)


@healthy
def test_autoencoders_of_tokens():
    for mix in torch.tanh, lambda x: x + x.mean(1, keepdim=True):
        model = with_loss(lambda model, ids: score(model(ids), ids), language_model(mix))
    return model


@healthy
def test_a_text_of_repeats():
    data = [(torch.randint(V, (N, 1)).repeat(1, T), None) for _ in range(STEPS)]
    return with_loss(lambda model, ids: score(model(ids)[:, :-1], ids[:, 1:]), data=data)


def padded(loss, left=False):
    def batch():
        mask = torch.arange(T) < torch.randint(3, T, (N, 1))
        mask = mask.flip(1) if left else mask
        return torch.randint(1, V, (N, T)) * mask, mask

    model = language_model()
    return train(model, lambda ids, mask: loss(model(ids, mask)[:, :-1], ids, mask), [batch() for _ in range(STEPS)])


@bug("padding-in-loss", says="-100")
def test_padding_that_is_scored(bug):
    return padded(lambda logits, ids, mask: score(logits, ids[:, 1:], ignore_index=-100 if bug else 0))


@bug("padding-in-loss")
def test_padding_on_the_left_and_a_loss_that_is_masked_afterwards(bug):
    def loss(logits, ids, mask):
        each = score(logits, ids[:, 1:], reduction="none")
        return each.mean() if bug else (each * mask[:, 1:].flatten()).mean()

    return padded(loss, left=True)


@healthy
def test_a_pad_that_ends_the_text():
    return padded(lambda logits, ids, mask: score(logits, ids[:, 1:].where(mask[:, :-1], -100)))
